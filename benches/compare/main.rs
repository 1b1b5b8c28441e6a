//! tidegate beside governor, interleaved. It prints JSON lines, which `make bench` turns into
//! tables. Arguments pick parts by name.

mod calls;
mod harness;
mod latency;
mod scale;
#[path = "../subjects/mod.rs"]
mod subjects;

fn main() {
    let parts: [(&str, fn()); 9] = [
        ("targets", calls::targets),
        ("algorithms", calls::algorithms),
        ("overheads", calls::overheads),
        ("shared", calls::shared_memory),
        ("logs", scale::logs),
        ("keys", scale::keys),
        ("memory", scale::memory),
        ("contention", latency::contention),
        ("growth", latency::growth),
    ];
    let chosen: Vec<String> = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect();
    for (name, part) in parts {
        if chosen.is_empty() || chosen.iter().any(|it| it == name) {
            part();
        }
    }
}
