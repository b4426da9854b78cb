"""Translation of a formula, or a list of predictors, into the columns of a design matrix."""
