# A reference case by nlmixr2's SAEM at its defaults: with standard errors, and without its tables.

job <- dget(commandArgs(trailingOnly = TRUE)[1])
source(job$common)
suppressMessages(library(nlmixr2))
rxode2::setRxThreads(1)
source(job$models)

case <- cases[[job$case]]
events <- read.csv(job$data)
if (!is.null(case$prepare)) events <- case$prepare(events)
names(events)[names(events) == "DOSE"] <- "DOSEMG"  # rxode2 reserves the name
estimate <- function(...) {
  control <- saemControl(print = 0, calcTables = FALSE, ...)
  suppressWarnings(suppressMessages(nlmixr2(case$model, events, "saem", control)))
}

# A few iterations compile the model, which the timed fit then finds ready.
invisible(estimate(nBurn = 3, nEm = 3))
found <- timed(estimate, once_after = 2)

# The estimates, under the reference's names.
theta <- found$value$theta
is_log <- startsWith(names(theta), "log_")
theta[is_log] <- exp(theta[is_log])
values <- c(theta, diag(found$value$omega))
names(values) <- sub("^eta_", "omega2_", sub("^log_", "", names(values)))
result(seconds = found$seconds, objective = NaN,
       note = paste0("{", paste0('"', names(values), '": ', values, collapse = ", "), "}"))
