//! Traefik, for plain HTTP. One file is both its static and its dynamic configuration.

use super::{Plan, put};
use crate::Result;
use crate::feature::{Feature, Section};

pub fn config(plan: &Plan) -> Result<String> {
    let [mut router, mut service, mut transport] = [const { String::new() }; 3];
    let mut middleware = String::new();
    for feature in &plan.features {
        match feature {
            Feature::Native(Section::Proxy, keys) => {
                put!(router, "middlewares = ['remedy']");
                put!(middleware, "[http.middlewares.remedy]\n{keys}");
            }
            Feature::Native(Section::Pool, keys) => put!(service, "{keys}"),
            Feature::Native(Section::Backend, keys) => put!(transport, "{keys}"),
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
{middleware}",
        listen = plan.listen
    ))
}
