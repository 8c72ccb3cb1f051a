"""The likelihood: from predictions to the objective that an estimator minimises.

Notation, for one subject:

    eta = L u    its q random effects, where Omega = L L' and u is standard normal
    D            the deviance, -2 log p(data | eta)
    l = D + u'u  -2 log of the joint density of its data and u
    M            the data's information on eta: half of D's Hessian in eta, or of that Hessian's expectation
    H = I + L'ML the precision of u given the data
    F            its share of the objective, which approximates -2 log p(data); its *score* is dF / dtheta

In names, ``in_x`` is a derivative with respect to x. A method called ``information`` on a marginal likelihood gives
the expected Hessian of the objective, which is twice Fisher's information; that of a distribution gives Fisher's own.

The solver does not differentiate in theta and eta, but along a few *directions*, which are linear in both and constant
over each *run* of a subject's records (``backend/design.py``). So sums over observations are first taken by run and
along the directions, and only then carried over to eta and theta.

A reading order:

1. ``evaluator`` solves the model, and ``moments`` adds the residual variance.
2. ``observation_model`` and ``censoring`` say which distribution each observation has. ``terms`` writes out D and its
   derivatives for one observation, and ``observation_loop`` sums them over each run; or ``wide_loop`` does, if there
   are many random effects.
3. ``joint_density`` puts those together as l, and ``subject`` carries the sums over to eta.
4. ``modes`` minimises l for each subject, with the kernels in ``newton``, ``pipeline`` and ``warm_start``.
   ``mode_starts`` says where to look for a better mode.
5. ``marginal`` is the objective's interface. ``foce``, ``laplace`` and ``quadrature`` implement it, with the gradient
   from ``scores``, and the expected Hessian from ``linearised`` and ``information``. ``axes`` and ``node_sums`` serve
   the last two. ``hessian`` differences the gradient, on jets that ``taylor`` extrapolates if that is cheaper;
   ``kinks`` does so for an objective that is not smooth.
6. ``importance/`` samples round the modes, for the exact likelihood.
   ``whitening`` serves correlated residuals, and ``prior_density`` and
   ``penalty`` serve priors.
7. ``mixture`` sums a ``MarginalLikelihood`` over classes, and ``penalised`` adds the priors' penalty to one.

Estimators use ``Evaluator``, ``JointDensity``, ``Modes`` and ``MarginalLikelihood``, but not the kernels behind them.
"""
