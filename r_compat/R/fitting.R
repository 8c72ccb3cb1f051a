# Helpers for a script that pynlmeode wrote: the model function, the search for a converged fit, and its results.

observed_records <- function(records) {
  records$.record <- seq_len(nrow(records))
  if (is.null(records[[".observed"]])) records else records[records$.observed == 1, ]
}

# On each row, the name of the argument that is true there.
strata <- function(...) {
  tests <- cbind(..., other = TRUE)
  colnames(tests)[max.col(tests != 0, "first")]
}

# The raw inputs `p` with the individual parameters added.
with_individual <- function(system, p, n = length(p[[1]])) {
  found <- system$individual(p)
  p[names(found)] <- lapply(found, rep_len, n)
  p
}

# For each record, the observation whose parameters it shares: the next one in its stretch and innermost group.
parameter_sources <- function(records, observations, group) {
  following <- findInterval(seq_len(nrow(records)) - 1, observations$.record) + 1
  if (!is.null(group) && !is.null(records[[".system"]])) {
    key <- paste(stretches(records), records[[group]])
    own <- match(key, key[observations$.record])
    following[!is.na(own)] <- own[!is.na(own)]
  }
  observations$.record[following]
}

# The function for nlme's formula, with central differences as its gradient. nlme's own forward differences are too
# short for an integrator. Here the shifted copies are solved together, so that they share their steps.
model_function <- function(system, records, observations, sizes, group = NULL) {
  n <- nrow(records)
  q <- length(sizes)
  copies <- 2 * q + 1
  source <- parameter_sources(records, observations, group)
  integrated <- !is.null(system[["states"]])
  if (integrated) records$.stretch <- stretches(records)
  stacked <- lapply(records, rep, copies)
  if (integrated) stacked$.stretch <- stacked$.stretch + rep(n * (seq_len(copies) - 1), each = n)
  last <- NULL

  function(...) {
    given <- lapply(list(...), as.vector)
    if (identical(given, last$given)) return(last$value)
    record <- given[[q + 1]]
    steps <- 1e-5 * pmax(sizes, vapply(given[1:q], function(x) mean(abs(x)), 0))
    p <- lapply(1:q, function(k) {
      rep(given[[k]][match(source, record)], copies) + steps[k] * rep(c(0, 1:q == k, -(1:q == k)), each = n)
    })
    p <- c(setNames(p, names(sizes)), stacked[system$covariates])
    if (integrated) p <- c(p, list(t = stacked$.time), solve_records(system, stacked, p))
    all <- matrix(suppressWarnings(system$prediction(with_individual(system, p))$value), n, copies)[record, ]
    failed <- !is.finite(rowSums(all))
    if (is.null(last) && any(failed)) stop("the model has no finite value at the starting values")
    all[failed, ] <- 1e30 # nlme would take a missing value for a perfect fit
    gradient <- sweep(all[, 1 + 1:q, drop = FALSE] - all[, 1 + q + 1:q, drop = FALSE], 2, 2 * steps, "/")
    colnames(gradient) <- names(sizes)
    last <<- list(given = given, value = structure(all[, 1], gradient = gradient))
    last$value
  }
}

# The first converged fit among these tolerances for the least-squares step, or else the first error.
first_converged <- function(fit_from, start, tolerances, sigma) {
  failure <- NULL
  for (tolerance in tolerances) {
    control <- list(
      pnlsTol = tolerance, nlsTol = tolerance, tolerance = max(tolerance / 10, 1e-6), maxIter = 60,
      pnlsMaxIter = 30, nlsMaxIter = 30, msMaxIter = 300, eval.max = 600, minScale = 1e-4, sigma = sigma
    )
    capture.output(fit <- tryCatch(suppressWarnings(fit_from(start, control)), error = identity))
    if (is.null(fit)) fit <- simpleError("the approximate covariance matrix is not of full rank")
    if (!inherits(fit, "error")) return(structure(fit, tolerance = tolerance))
    if (is.null(failure)) failure <- fit
  }
  failure
}

# nlme's default tolerance leaves it short of its fixed point, and a tight one often fails from afar. So fit loosely,
# and go on from R's own answer as tightly as it will converge. Starting again also frees an SD that is stuck at zero.
converge <- function(fit_from, start, mixed, integrated, sigma = 0) {
  rough <- first_converged(fit_from, unname(start), c(1e-2, 1e-1, 1e-3), sigma)
  if (inherits(rough, "error")) stop(conditionMessage(rough), call. = FALSE)
  again <- if (mixed) list(fixed = nlme::fixef(rough), random = rough$coefficients$random) else coef(rough)
  fine <- first_converged(fit_from, again, 10^((if (integrated) -4 else -5):-3), sigma)
  if (inherits(fine, "error")) rough else fine
}

# The covariance of the random effects at a level, counted from the outermost.
random_covariance <- function(fit, level) {
  scale <- if (is.null(fit[["absolute"]])) fit$sigma^2 else 1
  scale * nlme::pdMatrix(rev(unclass(fit$modelStruct$reStruct))[[level]])
}

random_sd <- function(fit, level, i) sqrt(random_covariance(fit, level)[[i, i]])

random_cor <- function(fit, level, i, j) cov2cor(random_covariance(fit, level))[[i, j]]

# A parameter of the k-th variance function.
variance_parameter <- function(fit, k, parameter, stratum) {
  structure <- fit$modelStruct$varStruct
  if (inherits(structure, "varComb")) structure <- structure[[k]]
  values <- coef(structure, unconstrained = FALSE, allCoef = TRUE)
  value <- if (is.matrix(values)) values[[parameter, stratum]] else values[[if (nzchar(stratum)) stratum else parameter]]
  if (parameter == "prop") abs(value) else value
}
