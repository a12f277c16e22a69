"""Ops that the passes use and Inductor lacks, with the code that it emits for them."""
