"""What is expected of a case, as users write it down."""
