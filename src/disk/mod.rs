//! Bodies on disk: a site's files, and the spool. A worker makes no call here that may wait for a
//! disk. Those run on other threads, and the worker takes only what the kernel has in memory.

mod cached;
mod file;
mod reader;
pub mod recent;
mod root;
mod space;
pub mod spool;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::pin::Pin;

use parking_lot::Mutex;
pub use reader::FileReader;
pub use root::{Content, Found, Representation, StaticFile};
pub use space::{Purpose, Space};
pub use spool::Spool;
use tokio::sync::Semaphore;

use crate::blocking;
use crate::config::{Config, Diagnostics};

/// Work for another thread, which begins when this is first polled.
type Job<T> = Pin<Box<dyn Future<Output = io::Result<T>>>>;

/// For the spool, and for each root. A hung mount thus stops only what needs it.
const MOST_THREADS: usize = 32;
static SPOOL_THREADS: Semaphore = Semaphore::const_new(MOST_THREADS);

/// A root's count is never freed, as threads that hang on it may outlast any reload.
fn threads_of(root: &Path) -> &'static Semaphore {
    static BY_ROOT: Mutex<BTreeMap<PathBuf, &Semaphore>> = Mutex::new(BTreeMap::new());
    let new = || &*Box::leak(Box::new(Semaphore::new(MOST_THREADS)));
    BY_ROOT.lock().entry(root.into()).or_insert_with(new)
}

fn job<T: Send + 'static>(
    threads: &'static Semaphore,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Job<T> {
    Box::pin(async move { blocking::among(threads, work).await? })
}

/// Reports the folders that `config` needs and that cannot be used. It blocks.
pub fn check(config: &Config, report: &mut Diagnostics) {
    let routes = config.frontends.iter().flat_map(|it| &it.routes);
    for files in routes.filter_map(|route| route.files.as_ref()) {
        if let Err(error) = root::open_folder(&files.root.path) {
            let folder = files.root.path.display();
            report.push((files.root.place).error(format!("cannot serve {folder}: {error}")));
        }
    }
    let dir = &config.spool.dir;
    if config.pools.iter().any(|pool| pool.buffer.is_some())
        && let Err(error) = spool::create(&dir.path)
    {
        let help = "`buffer` needs a folder that the proxy can write to: set `spool.dir`";
        report.push(dir.place.error(error.to_string()).help(help));
    }
}
