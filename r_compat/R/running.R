# Runs a generated script in embedded R, leaving nothing in the workspace, and gathers what nlme found.

# Standard errors of variances(fit), by the delta method from nlme's apVar, whose SDs are not relative to sigma.
variance_errors <- function(fit, variances) {
  natural <- function(pd) {
    if (inherits(pd, "pdBlocked")) for (k in seq_along(pd)) pd[[k]] <- natural(pd[[k]])
    if (inherits(pd, "pdSymm")) nlme::pdNatural(pd) else pd
  }
  moved <- fit
  moved$absolute <- TRUE
  for (k in seq_along(fit$modelStruct$reStruct)) moved$modelStruct$reStruct[[k]] <- natural(fit$modelStruct$reStruct[[k]])
  centre <- attr(fit$apVar, "Pars")
  scale <- names(centre) == "lSigma"
  at <- function(x) {
    moved$modelStruct <- nlme::`coef<-`(moved$modelStruct, value = x[!scale])
    variances(moved, fit$sigma * exp(sum((x - centre)[scale])))
  }
  slopes <- sapply(seq_along(centre), function(k) {
    step <- 1e-5 * (seq_along(centre) == k)
    (at(centre + step) - at(centre - step)) / 2e-5
  })
  slopes <- matrix(slopes, ncol = length(centre))
  errors <- sqrt(rowSums((slopes %*% fit$apVar) * slopes))
  ifelse(abs(at(centre) - variances(fit)) <= 1e-6 * abs(variances(fit)), errors, NaN)
}

function(helpers, body, records) {
  script <- new.env(parent = asNamespace("nlme"))
  script$records <- records
  # nlme looks for the model function on the search path.
  attach(list(pynlmeode_model = function(...) script$pynlmeode_model(...)), name = "pynlmeode", warn.conflicts = FALSE)
  on.exit(detach("pynlmeode"))
  eval(parse(text = c(helpers, body), keep.source = FALSE), script)
  fit <- script$fit
  mixed <- inherits(fit, "nlme")
  fitted <- as.matrix(if (mixed) fit$fitted else c(fitted(fit)))
  if (any(abs(fitted) >= 1e29)) stop("the model has no finite value at R's estimates")
  table <- summary(fit)$tTable
  values <- script$variances(fit)
  effects <- lapply(seq_len(if (mixed) fit$dims$Q else 0), function(k) {
    c(fit$coefficients$random[[k]][as.character(fit$groups[[k]]), ])
  })
  list(
    llf = c(logLik(fit)), fixed = table[, 1], se = table[, 2],
    margin = qt(0.975, if (mixed) table[, "DF"] else nrow(fitted) - nrow(table)) * sqrt(diag(vcov(fit))),
    variances = as.double(values),
    variance_se = as.double(tryCatch(suppressWarnings(variance_errors(fit, script$variances)),
                                     error = function(e) values * NaN)),
    population = fitted[, 1], individual = fitted[, ncol(fitted)], sd = c(attr(fit$residuals, "std")),
    effects = effects, tolerance = attr(fit, "tolerance"),
    version = paste0("R ", getRversion(), ", nlme ", utils::packageDescription("nlme")$Version)
  )
}
