"""The runs that a compiled call is judged against."""
