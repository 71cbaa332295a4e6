//! The origin that is a folder. What it has no file for goes to the route's pool, if there is one.

use std::path::Path;
use std::rc::Rc;

use smallvec::SmallVec;

use crate::config::{Action, Files, Route};
use crate::disk::{Content, FileReader, Found, StaticFile, recent};
use crate::failure::{Failure, Reason};
use crate::net::clock;
use crate::policy::{Origin, Reply, files};
use crate::proxy::http::exchange::Exchange;
use crate::proxy::overload::Resource;
use crate::proxy::wait::Waiter;
use crate::telemetry::FileLookup;
use crate::time::Time;
use crate::wire::ClientCodec;

/// Who answers. A large file's reply has no body, as that is to be read from the reader beside it.
type Chosen = (Origin, Option<Box<FileReader>>);

pub async fn choose(
    exchange: &mut Exchange<'_, impl ClientCodec>,
    route: &Route,
    settings: &Files,
) -> Chosen {
    if !files::reads(exchange.request) {
        return (exchange.origin(), None);
    }
    match look_up(exchange, route, settings).await {
        Ok((chosen, result)) => {
            exchange.snapshot.counters.file_lookup(result);
            chosen
        }
        Err(failure) => (Origin::Reply(Reply::failure(failure, false)), None),
    }
}

async fn look_up(
    exchange: &mut Exchange<'_, impl ClientCodec>,
    route: &Route,
    settings: &Files,
) -> Result<(Chosen, FileLookup), Failure> {
    let root = &*settings.root.path;
    let missing = |exchange: &Exchange<'_, _>, cause| {
        let origin = match route.action {
            Action::Files => Origin::Reply(files::not_found(cause)),
            _ => exchange.origin(),
        };
        Ok(((origin, None), FileLookup::Missing))
    };
    let path = exchange.request.path();
    let Some(mut name) = files::name(path).map(|it| SmallVec::<[u8; 128]>::from_slice(&it)) else {
        return missing(exchange, "dot files are never served");
    };
    // `strip_prefix` turns the prefix alone into `/`.
    let mut may_lack_slash = route.strip_prefix && path == b"/";
    let mut found = find(exchange, root, &name).await?;
    if let Found::Folder = found {
        name.push(b'/');
        name.extend_from_slice(files::INDEX);
        (found, may_lack_slash) = (find(exchange, root, &name).await?, true);
    }
    let mut result = FileLookup::Found;
    if let Some(fallback) = &settings.fallback
        && !matches!(found, Found::File(_))
        && let Some(name) = files::name(fallback.as_bytes())
    {
        found = find(exchange, root, &name).await?;
        (result, may_lack_slash) = (FileLookup::Fallback, false);
    }
    let file = match found {
        Found::File(file) => file,
        Found::Folder => return missing(exchange, "it is a folder"),
        Found::Nothing(cause) => return missing(exchange, cause),
    };
    let target = exchange.decision.target(exchange.request);
    Ok(
        match may_lack_slash.then(|| files::add_slash(target)).flatten() {
            Some(redirect) => ((Origin::Reply(redirect), None), result),
            None => (serve(exchange, &file), result),
        },
    )
}

async fn find(
    exchange: &mut Exchange<'_, impl ClientCodec>,
    root: &Path,
    name: &[u8],
) -> Result<Found<Rc<StaticFile>>, Failure> {
    match recent::find(root, name, exchange.decision.accepted, exchange.now) {
        Some(found) => Ok(found),
        None => Box::pin(open(exchange, root, name)).await,
    }
}

async fn open(
    exchange: &mut Exchange<'_, impl ClientCodec>,
    root: &Path,
    name: &[u8],
) -> Result<Found<Rc<StaticFile>>, Failure> {
    let (frontend, client) = (&exchange.conn.frontend, exchange.decision.client_ip);
    let end = &mut exchange.end;
    (end.wait_for_room(frontend, Resource::Descriptors, client)).await?;
    let opened = end.wait(Time::NEVER, recent::open(root, name)).await?;
    exchange.now = clock::now();
    let opened = opened.unwrap_or(Err(std::io::ErrorKind::TimedOut.into()));
    opened.map_err(|error| {
        let cause = format!("cannot open a file in {}: {error}", root.display());
        Failure::new(Reason::LocalResources, cause)
    })
}

fn serve<C>(exchange: &Exchange<'_, C>, file: &StaticFile) -> Chosen {
    let chosen = file.representation(exchange.decision.accepted);
    let (mut reply, part) = chosen.description.reply(exchange.request, file.varies());
    let mut reader = None;
    match &chosen.content {
        _ if part.is_empty() => {}
        Content::Memory(data) => reply.body = data.slice(part.start as usize..part.end as usize),
        Content::Disk(file) => {
            file.try_cached(chosen.description.length);
            reader = Some(Box::new(FileReader::new(file.clone(), part)));
        }
    }
    (Origin::Reply(reply), reader)
}
