"""Who runs when. Pure logic, without processes or a clock, so that a night can be replayed."""
