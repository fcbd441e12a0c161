"""Works out whether a model fits a TPU slice, from its config alone and with no TPU."""
