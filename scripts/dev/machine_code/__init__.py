"""A GPU's machine code for the crate's launches, through a mock device."""
