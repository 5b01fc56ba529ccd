//! The real OpenTelemetry Collector, running `otel-config/collector.yaml` on loopback.

mod binary;

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub use self::binary::binary;

const OUTPUT: &str = "output.jsonl";
const LOG: &str = "log";
const PATIENCE: Duration = Duration::from_secs(60);

/// Where a collector listens, or will.
#[derive(Clone, Copy, Debug)]
pub struct Ports {
    grpc: SocketAddr,
    http: SocketAddr,
    prometheus: SocketAddr,
}

impl Ports {
    /// Ports on which nothing listens now.
    pub fn free() -> Self {
        // All are bound at once, so that they differ.
        let listeners = [(); 3].map(|()| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
        let [grpc, http, prometheus] = listeners.map(|listener| listener.local_addr().unwrap());
        Self {
            grpc,
            http,
            prometheus,
        }
    }

    /// The value of `OTEL_EXPORTER_OTLP_ENDPOINT` for gRPC.
    pub fn grpc_endpoint(&self) -> String {
        format!("http://{}", self.grpc)
    }

    /// The value of `OTEL_EXPORTER_OTLP_ENDPOINT` for HTTP.
    pub fn http_endpoint(&self) -> String {
        format!("http://{}", self.http)
    }
}

/// A running collector, killed when dropped.
pub struct Collector {
    process: Child,
    ports: Ports,
    dir: TempDir,
}

impl Collector {
    /// Starts one on free ports, and waits until it is ready.
    pub fn start() -> Self {
        // The ports might not stay free through a build.
        binary().expect("the collector builds");
        Self::start_on(Ports::free())
    }

    /// Starts one on ports chosen earlier, and waits until it is ready.
    pub fn start_on(ports: Ports) -> Self {
        let dir = TempDir::new().unwrap();
        let process = Command::new(binary().expect("the collector builds"))
            .arg("--config")
            .arg(crate::workspace_root().join("otel-config/collector.yaml"))
            .env("OTLP_GRPC_ADDRESS", ports.grpc.to_string())
            .env("OTLP_HTTP_ADDRESS", ports.http.to_string())
            .env("PROMETHEUS_ADDRESS", ports.prometheus.to_string())
            .env("OUTPUT_FILE", dir.path().join(OUTPUT))
            .stdin(Stdio::null())
            .stderr(File::create(dir.path().join(LOG)).unwrap())
            .spawn()
            .expect("the collector starts");
        let mut collector = Self {
            process,
            ports,
            dir,
        };
        collector.wait_until("became ready", |collector| {
            assert!(
                !collector.has_exited(),
                "the collector exited:\n{}",
                collector.log()
            );
            collector.log().contains("Everything is ready")
        });
        collector
    }

    /// The value of `OTEL_EXPORTER_OTLP_ENDPOINT` for gRPC.
    pub fn grpc_endpoint(&self) -> String {
        self.ports.grpc_endpoint()
    }

    /// The value of `OTEL_EXPORTER_OTLP_ENDPOINT` for HTTP.
    pub fn http_endpoint(&self) -> String {
        self.ports.http_endpoint()
    }

    /// A scrape of the Prometheus exporter, as OpenMetrics text, which has the exemplars.
    pub fn prometheus_text(&self) -> String {
        let response = minreq::get(format!("http://{}/metrics", self.ports.prometheus))
            .with_header("Accept", "application/openmetrics-text; version=1.0.0")
            .with_timeout(PATIENCE.as_secs())
            .send()
            .expect("the Prometheus exporter answers");
        let text = response.as_str().expect("a scrape is text");
        assert_eq!(response.status_code, 200, "{text}");
        text.to_owned()
    }

    /// What the collector has logged so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.dir.path().join(LOG)).unwrap()).into_owned()
    }

    /// Shuts it down, and returns what the file exporter wrote: a line of JSON for each request.
    pub fn stop(mut self) -> String {
        kill_process(Pid::from_child(&self.process), Signal::TERM).unwrap();
        self.wait_until("stopped", Self::has_exited);
        let status = self.process.wait().unwrap();
        assert!(
            status.success(),
            "the collector ended with {status}:\n{}",
            self.log()
        );
        fs::read_to_string(self.dir.path().join(OUTPUT)).unwrap()
    }

    fn has_exited(&mut self) -> bool {
        self.process.try_wait().unwrap().is_some()
    }

    fn wait_until(&mut self, what: &str, done: impl Fn(&mut Self) -> bool) {
        let start = Instant::now();
        while !done(self) {
            assert!(
                start.elapsed() < PATIENCE,
                "the collector never {what}:\n{}",
                self.log()
            );
            thread::sleep(Duration::from_millis(20));
        }
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        // These fail only if it is gone already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
