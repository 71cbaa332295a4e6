//! Traefik, for plain HTTP. One file is both its static and its dynamic configuration.

use super::{Plan, put};
use crate::Result;
use crate::feature::{Feature, Section};

pub fn config(plan: &Plan) -> Result<String> {
    let [mut router, mut service, mut transport] = [const { String::new() }; 3];
    let mut tables = String::new();
    for feature in &plan.features {
        match feature {
            Feature::Native(Section::Proxy, keys) => {
                put!(router, "middlewares = ['remedy']");
                put!(tables, "[http.middlewares.remedy]\n{keys}");
            }
            Feature::Native(Section::Pool, keys) => put!(service, "{keys}"),
            Feature::Native(Section::Backend, keys) => put!(transport, "{keys}"),
            Feature::Traces(collector, percent) => put!(
                tables,
                "[tracing]\nsampleRate = {:?}\notlp.http.endpoint = 'http://{collector}/v1/traces'",
                f64::from(*percent) / 100.0
            ),
            _ => return Err(format!("Traefik is not set up for {feature:?}").into()),
        }
    }
    let server = |addr| format!("{{ url = 'http://{addr}' }}, ");
    let servers: String = plan.backends.iter().map(server).collect();
    Ok(format!(
        "global = {{ checkNewVersion = false, sendAnonymousUsage = false }}
entryPoints.web.address = '{listen}'
providers.file.filename = 'proxy.toml'
[http.routers.web]
rule = 'PathPrefix(`/`)'
service = 'app'
{router}
[http.services.app.loadBalancer]
servers = [{servers}]
serversTransport = 'app'
{service}
[http.serversTransports.app]
maxIdleConnsPerHost = 1024
{transport}
{tables}",
        listen = plan.listen
    ))
}
