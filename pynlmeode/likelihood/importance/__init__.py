"""The exact likelihood, by importance sampling of each subject's random effects.

A subject's likelihood is the integral of exp(-l(u) / 2) over u. With draws u_j from a *proposal* density g, it is
estimated by the mean of the *weights* exp(-l(u_j) / 2) / g(u_j), and whatever is expected given the subject's data by a
weighted mean over the draws.

1. ``points`` has the quasi-random numbers, and ``proposal`` the mixture of t distributions that turns them into draws.
2. ``sums`` takes the draws through the joint density and adds up their weights, and ``adaptation`` fits the proposal to
   each subject.
3. ``transport`` carries the draws along as theta changes, so that one set of them serves a whole search.
4. ``likelihood`` puts these together as a ``MarginalLikelihood``, and ``precision`` shares out further draws.
   ``curvature`` gives its Hessian.
"""
