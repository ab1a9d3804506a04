"""From the arguments that a user gives to a value for each leaf."""
