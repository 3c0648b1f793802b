"""pytest's side: asks the supervisor to run a case."""
