//! Sends the crate's warnings to Python's `logging`, under the name "tidegate".

use pyo3::prelude::*;

struct Bridge;

impl log::Log for Bridge {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().starts_with("tidegate")
    }

    fn log(&self, record: &log::Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let method = match record.level() {
            log::Level::Error => "error",
            log::Level::Warn => "warning",
            _ => "info",
        };
        Python::try_attach(|py| {
            let logger =
                py.import("logging").and_then(|it| it.call_method1("getLogger", ("tidegate",)));
            if let Err(error) =
                logger.and_then(|it| it.call_method1(method, ("%s", record.args().to_string())))
            {
                error.write_unraisable(py, None);
            }
        });
    }

    fn flush(&self) {}
}

pub(super) fn install() {
    // The extension has its own copy of `log`, so this fails only if it is initialised twice.
    if log::set_logger(&Bridge).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
}
