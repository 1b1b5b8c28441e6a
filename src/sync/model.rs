//! The same names over loom.
