"""Tables, as editors and spreadsheets save them."""
