use tidegate::OnStoreError;

use crate::{
    admitted,
    load::Load,
    open,
    server::{Server, eventually},
    try_open,
};

struct Pair {
    primary: Server,
    replica: Server,
    sentinel: Server,
    uri: String,
}

impl Pair {
    fn start() -> Self {
        let primary = Server::with("repl-diskless-sync-delay 0");
        let replica = Server::with(&format!("replicaof 127.0.0.1 {}", primary.port));
        eventually("it replicates", || primary.ask::<String>("INFO").contains("state=online"));
        let mut sentinel = Server::with(&format!(
            "requirepass watch\nsentinel monitor main 127.0.0.1 {} 1\n\
             sentinel down-after-milliseconds main 2000\nsentinel failover-timeout main 5000",
            primary.port
        ));
        sentinel.password = Some("watch");
        eventually("the sentinel knows the replica", || {
            let replicas: Vec<Vec<String>> = sentinel.ask("SENTINEL REPLICAS main");
            replicas.concat().windows(2).any(|field| field == ["master-link-status", "ok"])
        });
        let uri = format!(
            "redis+sentinel://{},{}/main/2?timeout=30&sentinel_password=watch",
            Server::stopped("").address(),
            sentinel.address()
        );
        Self { primary, replica, sentinel, uri }
    }

    /// Waits until the replica has all that the primary has now.
    fn replicate(&self) {
        let written = self.primary.info("master_repl_offset:");
        eventually("it has replicated", || self.replica.info("master_repl_offset:") >= written);
    }
}

#[test]
fn when_the_primary_dies_its_replica_carries_the_budgets_on() {
    let mut pair = Pair::start();
    let (load, limiter) = (Load::start(&pair.uri), open(&pair.uri, "5/hour"));
    assert_eq!(admitted(&limiter, "k", 3), 3);
    pair.replicate();
    pair.primary.kill();
    load.wait_for(true);
    let resumed = load.wait_for(false);
    eventually("the idle limiter follows", || !limiter.peek("k").degraded());
    assert_eq!(admitted(&limiter, "k", 5), 2);
    load.finish(resumed.start);
    assert!(pair.replica.info("db2:keys=") > 0);
}

#[test]
fn a_planned_failover_is_followed_while_the_old_primary_still_takes_writes() {
    let pair = Pair::start();
    let load = Load::start(&pair.uri);
    // The sentinel cannot demote it, so no error will ever tell of the change.
    pair.primary.ask::<()>("ACL SETUSER default -slaveof -replicaof");
    pair.sentinel.ask::<()>("SENTINEL FAILOVER main");
    eventually("traffic reaches the new primary", || {
        pair.replica.info("cmdstat_evalsha:calls=") > 20
    });
    let moved = load.wait_for(false);
    assert!(pair.primary.ask::<String>("INFO").contains("role:master"));
    load.finish(moved.start);

    for (right, wrong, cause) in
        [("/main", "/typo", "no such service"), ("=watch", "=guess", "WRONGPASS")]
    {
        let error =
            try_open(&pair.uri.replace(right, wrong), "1/s", OnStoreError::Local).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
