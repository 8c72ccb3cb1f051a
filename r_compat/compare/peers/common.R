# The job, and the timing rule, for a race's R side.

job <- jsonlite::fromJSON(commandArgs(trailingOnly = TRUE)[1])

# CPU time of this process alone: a compiler runs as a child, and is not counted.
cpu <- function() sum(proc.time()[c("user.self", "sys.self")])

# Work that ends within `once_after` seconds is repeated, and its least time counts. Slower work is timed once.
timed <- function(work, once_after = 5) {
  times <- numeric()
  repeat {
    began <- cpu()
    value <- work()
    times <- c(times, cpu() - began)
    if (times[1] > once_after || sum(times[-1]) >= job$repeat_for || length(times) > 20) break
  }
  list(seconds = min(times), value = value)
}

result <- function(...) cat("\nRESULT ", jsonlite::toJSON(list(...), auto_unbox = TRUE, digits = NA), "\n", sep = "")
