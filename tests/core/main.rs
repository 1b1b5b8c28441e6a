//! The algorithms, the keyed table and the verbs, through the public API and in private memory.

mod oracle;
mod promises;
mod support;
mod vectors;
