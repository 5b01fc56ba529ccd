//! The one reading of the standard `OTEL_*` variables.
//!
//! As the specification asks, a bad choice or number is ignored with a warning. A bad endpoint,
//! header or certificate stops the agent, since data would go astray.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Result, anyhow, ensure};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use opentelemetry_otlp::{
    OTEL_EXPORTER_OTLP_PROTOCOL_GRPC as GRPC, OTEL_EXPORTER_OTLP_PROTOCOL_HTTP_JSON as HTTP_JSON,
    OTEL_EXPORTER_OTLP_PROTOCOL_HTTP_PROTOBUF as HTTP_PROTOBUF, OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT,
    Protocol,
};
use opentelemetry_sdk::trace::Sampler;
use percent_encoding::percent_decode_str;
use tracing::warn;

use super::signal::Signal;
use crate::cli;

pub struct Settings {
    pub output: Option<PathBuf>,
    /// The signals that are not turned off.
    pub signals: Vec<Signal>,
    pub endpoints: BTreeMap<Signal, Endpoint>,
    pub interval: Option<Duration>,
    pub resource: Vec<(String, String)>,
    pub sampler: Sampler,
    pub metrics: MetricSettings,
}

#[derive(Clone, Copy)]
pub struct MetricSettings {
    pub delta: bool,
    pub exemplars: bool,
}

pub struct Endpoint {
    pub uri: Uri,
    /// The variable that sets `uri`.
    pub variable: String,
    pub protocol: Protocol,
    pub headers: HeaderMap,
    pub timeout: Duration,
    pub gzip: bool,
    pub roots: Option<Variable>,
    pub client_certificate: Option<Variable>,
    pub client_key: Option<Variable>,
}

#[derive(Clone)]
pub struct Variable {
    pub name: String,
    pub value: String,
}

impl Settings {
    pub fn from_environment(output: Option<PathBuf>) -> Result<Self> {
        let variables = std::env::vars_os().map(|(name, value)| {
            (
                name.to_string_lossy().into_owned(),
                value.to_string_lossy().into_owned(),
            )
        });
        let mut reader = Reader {
            variables: variables.collect(),
            warnings: Vec::new(),
        };
        let settings = reader.settings(output);
        for warning in reader.warnings {
            warn!("{warning}");
        }
        settings
    }
}

struct Reader {
    variables: BTreeMap<String, String>,
    /// Each once, though a variable is read for every signal.
    warnings: Vec<String>,
}

impl Reader {
    fn settings(&mut self, output: Option<PathBuf>) -> Result<Settings> {
        let mut signals = Signal::ALL.to_vec();
        signals.retain(|signal| {
            let exporter = self.get(&format!("OTEL_{}_EXPORTER", signal.name().to_uppercase()));
            self.choice(exporter, &[("otlp", true), ("none", false)])
                .unwrap_or(true)
        });
        if self.is_true(self.get("OTEL_SDK_DISABLED")) {
            signals.clear();
        }
        if let Some(file) = self.get("OTEL_CONFIG_FILE") {
            self.ignore(&file, "set the OTEL_EXPORTER_OTLP_* variables instead");
        }
        let mut endpoints = BTreeMap::new();
        for &signal in &signals {
            if output.is_none() || self.otlp(signal, "ENDPOINT").is_some() {
                endpoints.insert(signal, self.endpoint(signal)?);
            }
        }
        let temporality = self.get("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE");
        let exemplars = self.get("OTEL_METRICS_EXEMPLAR_FILTER");
        Ok(Settings {
            output,
            signals,
            endpoints,
            interval: self.milliseconds(
                self.get("OTEL_METRIC_EXPORT_INTERVAL"),
                cli::checked_interval,
            ),
            resource: self.resource(),
            sampler: self.sampler(),
            metrics: MetricSettings {
                // `lowmemory` changes only synchronous instruments, and all of these are observed.
                delta: self
                    .choice(
                        temporality,
                        &[("cumulative", false), ("delta", true), ("lowmemory", false)],
                    )
                    .unwrap_or(false),
                exemplars: self
                    .choice(
                        exemplars,
                        &[
                            ("trace_based", true),
                            ("always_on", true),
                            ("always_off", false),
                        ],
                    )
                    .unwrap_or(true),
            },
        })
    }

    fn endpoint(&mut self, signal: Signal) -> Result<Endpoint> {
        let protocols = [
            (HTTP_PROTOBUF, Protocol::HttpBinary),
            (GRPC, Protocol::Grpc),
            (HTTP_JSON, Protocol::HttpJson),
        ];
        let protocol = self
            .choice(self.otlp(signal, "PROTOCOL"), &protocols)
            .unwrap_or(Protocol::HttpBinary);
        let port = if protocol == Protocol::Grpc {
            4317
        } else {
            4318
        };
        let given = self.otlp(signal, "ENDPOINT").unwrap_or_else(|| Variable {
            name: opentelemetry_otlp::OTEL_EXPORTER_OTLP_ENDPOINT.to_owned(),
            value: format!("http://localhost:{port}"),
        });
        let insecure = self.is_true(self.otlp(signal, "INSECURE"));
        let timeout = self.milliseconds(self.otlp(signal, "TIMEOUT"), Ok);
        Ok(Endpoint {
            uri: uri(&given, signal, protocol, insecure, port)?,
            variable: given.name,
            protocol,
            headers: self
                .otlp(signal, "HEADERS")
                .map_or(Ok(HeaderMap::new()), |given| headers(&given))?,
            // Zero means no limit.
            timeout: timeout.map_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, |limit| {
                if limit.is_zero() {
                    Duration::MAX
                } else {
                    limit
                }
            }),
            gzip: self
                .choice(
                    self.otlp(signal, "COMPRESSION"),
                    &[("gzip", true), ("none", false)],
                )
                .unwrap_or(false),
            roots: self.otlp(signal, "CERTIFICATE"),
            client_certificate: self.otlp(signal, "CLIENT_CERTIFICATE"),
            client_key: self.otlp(signal, "CLIENT_KEY"),
        })
    }

    fn resource(&mut self) -> Vec<(String, String)> {
        let given = self.get("OTEL_RESOURCE_ATTRIBUTES");
        let attributes = given.and_then(|given| {
            pairs(&given.value)
                .map_err(|_| self.ignore(&given, "write it as key=value,key=value"))
                .ok()
        });
        let name = self
            .get("OTEL_SERVICE_NAME")
            .map(|name| ("service.name".to_owned(), name.value));
        attributes.into_iter().flatten().chain(name).collect()
    }

    /// No span has a parent, so each `parentbased_` sampler is its root sampler.
    fn sampler(&mut self) -> Sampler {
        let samplers = [
            ("always_on", Some(Sampler::AlwaysOn)),
            ("always_off", Some(Sampler::AlwaysOff)),
            ("traceidratio", None),
            ("parentbased_always_on", Some(Sampler::AlwaysOn)),
            ("parentbased_always_off", Some(Sampler::AlwaysOff)),
            ("parentbased_traceidratio", None),
        ];
        let chosen = self
            .choice(self.get("OTEL_TRACES_SAMPLER"), &samplers)
            .unwrap_or(Some(Sampler::AlwaysOn));
        chosen.unwrap_or_else(|| {
            let ratio = self.parsed(self.get("OTEL_TRACES_SAMPLER_ARG"), |text| {
                let ratio = text
                    .parse()
                    .ok()
                    .filter(|ratio| (0.0..=1.0).contains(ratio));
                ratio.ok_or_else(|| "give a number from 0 to 1".to_owned())
            });
            Sampler::TraceIdRatioBased(ratio.unwrap_or(1.0))
        })
    }

    /// Empty means unset.
    fn get(&self, name: &str) -> Option<Variable> {
        let value = self.variables.get(name)?.trim();
        (!value.is_empty()).then(|| Variable {
            name: name.to_owned(),
            value: value.to_owned(),
        })
    }

    fn otlp(&self, signal: Signal, setting: &str) -> Option<Variable> {
        let own = self.get(&format!(
            "OTEL_EXPORTER_OTLP_{}_{setting}",
            signal.name().to_uppercase()
        ));
        own.or_else(|| self.get(&format!("OTEL_EXPORTER_OTLP_{setting}")))
    }

    fn choice<T: Clone>(&mut self, variable: Option<Variable>, choices: &[(&str, T)]) -> Option<T> {
        self.parsed(variable, |text| {
            let chosen = choices
                .iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(text));
            let names = || {
                choices
                    .iter()
                    .map(|(name, _)| *name)
                    .collect::<Vec<_>>()
                    .join(", ")
            };
            chosen
                .map(|(_, value)| value.clone())
                .ok_or_else(|| format!("use one of {}", names()))
        })
    }

    fn is_true(&mut self, variable: Option<Variable>) -> bool {
        self.choice(variable, &[("true", true), ("false", false)])
            .unwrap_or(false)
    }

    fn milliseconds(
        &mut self,
        variable: Option<Variable>,
        check: fn(Duration) -> Result<Duration, &'static str>,
    ) -> Option<Duration> {
        self.parsed(variable, |text| {
            let number = text
                .parse::<u32>()
                .map_err(|_| "give a whole number of milliseconds");
            number
                .and_then(|number| check(Duration::from_millis(number.into())))
                .map_err(str::to_owned)
        })
    }

    fn parsed<T>(
        &mut self,
        variable: Option<Variable>,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Option<T> {
        let variable = variable?;
        parse(&variable.value)
            .map_err(|fix| self.ignore(&variable, &fix))
            .ok()
    }

    fn ignore(&mut self, Variable { name, value }: &Variable, fix: &str) {
        let warning = format!("{name}={value:?} is ignored; {fix}");
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }
}

fn uri(
    given: &Variable,
    signal: Signal,
    protocol: Protocol,
    insecure: bool,
    port: u16,
) -> Result<Uri> {
    let Variable { name, value } = given;
    ensure!(
        !value.contains('@'),
        "{name} holds a user name or password; put credentials in OTEL_EXPORTER_OTLP_HEADERS"
    );
    let mut text = value.clone();
    if protocol == Protocol::Grpc && !text.contains("://") {
        text.insert_str(0, if insecure { "http://" } else { "https://" });
    }
    // The general endpoint is a base. A signal's own is taken as it is.
    if protocol != Protocol::Grpc && name == opentelemetry_otlp::OTEL_EXPORTER_OTLP_ENDPOINT {
        let (base, query) = text.split_at(text.find('?').unwrap_or(text.len()));
        text = format!("{}/v1/{}{query}", base.trim_end_matches('/'), signal.name());
    }
    let is_usable = |uri: &Uri| {
        let host = uri.host().unwrap_or_default();
        let has_good_port =
            uri.port_u16().is_some() || uri.authority().is_some_and(|authority| authority == host);
        matches!(uri.scheme_str(), Some("http" | "https")) && !host.is_empty() && has_good_port
    };
    text.parse().ok().filter(is_usable).ok_or_else(|| {
        let shown = value.split('?').next().unwrap_or_default();
        anyhow!(
            "{name}={shown:?} is not an http or https URL; give one such as http://localhost:{port}"
        )
    })
}

/// Reads `key=value,key=value`. The error is the number of the bad entry.
fn pairs(text: &str) -> Result<Vec<(String, String)>, usize> {
    let decode = |text: &str| {
        Some(
            percent_decode_str(text.trim())
                .decode_utf8()
                .ok()?
                .into_owned(),
        )
    };
    let entries = text
        .split(',')
        .zip(1..)
        .filter(|(entry, _)| !entry.trim().is_empty());
    let pair = |entry: &str| {
        let (key, value) = entry.split_once('=')?;
        Some((decode(key).filter(|key| !key.is_empty())?, decode(value)?))
    };
    entries
        .map(|(entry, number)| pair(entry).ok_or(number))
        .collect()
}

/// Headers hold credentials, so no message shows any part of them.
fn headers(Variable { name, value }: &Variable) -> Result<HeaderMap> {
    let bad = |number| {
        anyhow!(
            "entry {number} of {name} is not a header; write them as key=value,key=value, percent-encoded"
        )
    };
    let header = |key: String, value: String| {
        let mut value = HeaderValue::try_from(value).ok()?;
        value.set_sensitive(true);
        Some((HeaderName::try_from(key).ok()?, value))
    };
    let pairs = pairs(value).map_err(bad)?.into_iter().zip(1..);
    pairs
        .map(|((key, value), number)| header(key, value).ok_or_else(|| bad(number)))
        .collect()
}
