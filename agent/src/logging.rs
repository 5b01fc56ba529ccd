//! The agent's own log, on standard error.

use tracing::{Level, warn};
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

pub fn start() {
    let given = std::env::var_os("OTEL_LOG_LEVEL").unwrap_or_default();
    let given = given.to_string_lossy();
    let level = match given.trim() {
        "" => Some(Level::INFO),
        name => name.parse().ok(),
    };
    // Only this crate's lines: the HTTP libraries log whole requests, headers included.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level.unwrap_or(Level::INFO));
    // Reporting a failed write would panic when standard error is a closed pipe.
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(ours).init();
    if level.is_none() {
        warn!("OTEL_LOG_LEVEL={given:?} is ignored; use error, warn, info or debug");
    }
}
