"""Private. One module for each kernel family: its versions, refusals, forward and backward."""
