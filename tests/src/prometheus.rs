//! Debian's Prometheus, unpacked into the cache, scraping the collector on loopback.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener},
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::{Arc, Weak},
    thread,
};

use gpuledger_rig::{
    Collector,
    setup::{cache, suite::Suite},
};
use serde_json::Value;
use tempfile::TempDir;

use crate::{agent::wait_for, telemetry::Attributes};

/// It is killed when dropped.
pub struct Prometheus {
    process: Child,
    address: String,
    dir: TempDir,
}

fn binary() -> PathBuf {
    // Installing the package would start a service.
    let dir = cache::entry("prometheus-bookworm", |dir| {
        Suite::open("bookworm", "main")?.unpack(&["prometheus"], dir)
    });
    dir.expect("Debian has Prometheus")
        .join("usr/bin/prometheus")
}

/// Passes scrapes on unchanged, for as long as the collector lives. Returns its own address.
fn relay(collector: Weak<Collector>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
    let address = listener.local_addr().expect("it is bound");
    thread::spawn(move || {
        for mut connection in listener.incoming().flatten() {
            let head = BufReader::new(&connection).lines().map_while(Result::ok);
            head.take_while(|line| !line.is_empty()).for_each(drop);
            let Some(text) = collector.upgrade().map(|it| it.prometheus_text()) else {
                break;
            };
            let head = "HTTP/1.0 200 OK\r\nContent-Type: application/openmetrics-text";
            // Prometheus may have given up on this scrape.
            let _ = connection.write_all(format!("{head}\r\n\r\n{text}").as_bytes());
        }
    });
    address
}

impl Prometheus {
    /// Returns once it has scraped the collector.
    pub fn scraping(collector: &Arc<Collector>) -> Self {
        let target = relay(Arc::downgrade(collector));
        let (binary, dir) = (binary(), TempDir::new().expect("a temporary directory"));
        let configuration = format!(
            "scrape_configs:
  - job_name: collector
    scrape_interval: 500ms
    honor_labels: true
    static_configs:
      - targets: ['{target}']
"
        );
        fs::write(dir.path().join("prometheus.yml"), configuration).expect("a file");
        let free = TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr());
        let address = free.expect("a free port").to_string();
        let process = Command::new(binary)
            .current_dir(&dir)
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"])
            .arg(format!("--web.listen-address={address}"))
            .env_clear()
            .stdin(Stdio::null())
            .stderr(File::create(dir.path().join("log")).expect("a log file"))
            .spawn();
        let prometheus = Self {
            process: process.expect("Prometheus starts"),
            address,
            dir,
        };
        wait_for("Prometheus's first scrape", || {
            prometheus.try_query("up == 1")?.pop()
        });
        prometheus
    }

    /// Each series of an instant query, with its value.
    pub fn query(&self, query: &str) -> Vec<(Attributes, f64)> {
        let found = self.try_query(query);
        found.unwrap_or_else(|| panic!("Prometheus refused {query}"))
    }

    fn try_query(&self, query: &str) -> Option<Vec<(Attributes, f64)>> {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let url = format!("http://{}/api/v1/query?query={encoded}", self.address);
        let response = minreq::get(url).with_timeout(30).send().ok()?;
        let answer: Value = serde_json::from_slice(response.as_bytes()).ok()?;
        let series = |series: &Value| {
            let labels = serde_json::from_value(series["metric"].clone()).ok()?;
            let value = series["value"][1].as_str()?.parse().ok()?;
            Some((Attributes(labels), value))
        };
        let all = answer["data"]["result"].as_array()?;
        all.iter().map(series).collect()
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = fs::read_to_string(self.dir.path().join("log"));
            eprintln!("Prometheus's log:\n{}", log.unwrap_or_default());
        }
        // Both fail only if it has been reaped already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
