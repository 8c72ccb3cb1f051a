"""A model's own trough, peak and AUC under some doses, and the dose that gives one patient a target."""
