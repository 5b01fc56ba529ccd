//! The TLS settings of one endpoint.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use super::settings::{Endpoint, Variable};

pub fn configuration(endpoint: &Endpoint) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    if let Some(file) = &endpoint.roots {
        let (added, _) = roots.add_parsable_certificates(certificates(file)?);
        ensure!(added > 0, unusable(file, "certificates"));
    } else if endpoint.uri.scheme_str() == Some("https") {
        let (added, _) =
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        ensure!(
            added > 0,
            "this host trusts no certificates; install ca-certificates, or set OTEL_EXPORTER_OTLP_CERTIFICATE"
        );
    }
    #[expect(
        deprecated,
        reason = "it lacks post-quantum key exchange, but needs no cmake and is far smaller"
    )]
    let provider = rustls::crypto::ring::default_provider();
    let builder = ClientConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    match (&endpoint.client_certificate, &endpoint.client_key) {
        (None, None) => Ok(builder.with_no_client_auth()),
        (Some(certificate), Some(key)) => {
            // The parser's errors can quote the file, so they are left out.
            let secret = PrivateKeyDer::from_pem_slice(&read(key, "a private key")?)
                .map_err(|_| anyhow!(unusable(key, "a private key")))?;
            builder
                .with_client_auth_cert(certificates(certificate)?, secret)
                .with_context(|| {
                    format!(
                        "{} and {} are no pair; give a certificate and its own key",
                        certificate.name, key.name
                    )
                })
        }
        (Some(only), None) | (None, Some(only)) => {
            bail!(
                "{} is set alone; set both the client certificate and the client key",
                only.name
            )
        }
    }
}

fn certificates(file: &Variable) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(&read(file, "certificates")?).collect();
    found
        .ok()
        .filter(|found| !found.is_empty())
        .with_context(|| unusable(file, "certificates"))
}

fn read(file: &Variable, contents: &str) -> Result<Vec<u8>> {
    let bytes = std::fs::read(&file.value).with_context(|| unusable(file, contents))?;
    Ok(bytes
        .strip_prefix("\u{feff}".as_bytes())
        .map(<[u8]>::to_vec)
        .unwrap_or(bytes))
}

/// The value is not shown: people paste the key itself there by mistake.
fn unusable(file: &Variable, contents: &str) -> String {
    format!(
        "{} cannot be used; give the path of a PEM file with {contents}",
        file.name
    )
}
