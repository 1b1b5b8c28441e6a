//! The stores under test.

use std::{
    env, fs,
    path::Path,
    sync::{
        Arc, LazyLock, Mutex, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use tidegate::{Builder, IntoPolicies, KeyedLimiter, ManualClock, OnStoreError};

use crate::server::{Cluster, Server};

static DIRECTORY: LazyLock<&Path> = LazyLock::new(|| {
    let directory = Path::new(concat!(env!("CARGO_TARGET_TMPDIR"), "/conformance"));
    fs::create_dir_all(directory).unwrap();
    // SAFETY: nothing in this program reads the environment but through `std`, which locks it.
    unsafe { env::set_var("TIDEGATE_SHM_DIR", directory) };
    directory
});

/// A name that no other test has.
fn unique() -> String {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    format!("test-{}-{}-x", std::process::id(), COUNT.fetch_add(1, Relaxed))
}

pub struct Store {
    uri: String,
    _resources: Box<dyn Send + Sync>,
}

/// Removes a shared-memory store's files.
struct Files(String);

impl Drop for Files {
    fn drop(&mut self) {
        fn remove(directory: &Path, name: &str) {
            for entry in fs::read_dir(directory).unwrap().flatten() {
                if entry.path().is_dir() {
                    remove(&entry.path(), name);
                } else if entry.file_name().to_string_lossy().contains(name) {
                    fs::remove_file(entry.path()).unwrap();
                }
            }
        }
        remove(&DIRECTORY, &self.0);
    }
}

impl Store {
    pub fn memory() -> Self {
        Self { uri: "memory://".into(), _resources: Box::new(()) }
    }

    pub fn shm() -> Self {
        LazyLock::force(&DIRECTORY);
        let name = unique();
        Self { uri: format!("shm://{name}"), _resources: Box::new(Files(name)) }
    }

    pub fn redis() -> Self {
        let server = Server::start();
        Self { uri: server.uri(), _resources: Box::new(server) }
    }

    /// Tests that run at once share one, since it takes seconds to form.
    pub fn cluster() -> Self {
        static RUNNING: Mutex<Weak<Cluster>> = Mutex::new(Weak::new());
        let mut running = RUNNING.lock().unwrap();
        let cluster = running.upgrade().unwrap_or_else(|| Arc::new(Cluster::start()));
        *running = Arc::downgrade(&cluster);
        Self { uri: cluster.uri(), _resources: Box::new(cluster) }
    }

    /// A failure is an error, so that no test passes on the fall-back.
    pub fn builder(&self, name: &str, policy: impl IntoPolicies) -> Builder<KeyedLimiter> {
        let builder = KeyedLimiter::builder(policy).storage_uri(&self.uri).name(name);
        builder.on_store_error(OnStoreError::Raise)
    }

    /// A limiter with budgets of its own, on the real clock.
    pub fn real(&self, policy: impl IntoPolicies) -> KeyedLimiter {
        self.builder(&unique(), policy).build().unwrap()
    }

    pub fn manual(&self, policy: impl IntoPolicies) -> (KeyedLimiter, ManualClock) {
        let clock = ManualClock::new();
        (self.builder(&unique(), policy).clock(clock.clone()).build().unwrap(), clock)
    }

    /// Two handles on the same budgets, on the real clock. In a shared store they are opened apart.
    pub fn pair(&self, policy: impl IntoPolicies + Clone) -> [KeyedLimiter; 2] {
        let name = unique();
        let first = self.builder(&name, policy.clone()).build().unwrap();
        match self.uri.as_str() {
            "memory://" => [first.clone(), first],
            _ => [first, self.builder(&name, policy).build().unwrap()],
        }
    }
}
