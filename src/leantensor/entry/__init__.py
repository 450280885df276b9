"""`audit`, and the choice of the kind of audit that its arguments ask for."""
