//! The files that a configuration is read from, and telling whether they have changed since.

use std::fs::{self, File};
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use glob::{MatchOptions, Pattern};
use xxhash_rust::xxh3::xxh3_128;

use super::LARGEST_TEXT_MIB;
use crate::stamp::Stamp;

/// Files with their stamps from just before they were read, so that no later change can be missed,
/// and patterns with what they matched. Its methods block.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inputs {
    files: Vec<(PathBuf, Stamp)>,
    globs: Vec<(Glob, Matches)>,
    /// Of the very texts that were read.
    hashes: Arc<HashMap<PathBuf, u128>>,
    /// Two paths led to one file. The same texts would not show that they still do.
    has_alias: bool,
}

type Matches = Result<Vec<PathBuf>, String>;

impl Inputs {
    pub fn add_file(&mut self, path: &Path) {
        self.files.push((path.into(), Stamp::of(path)));
    }

    /// A file's text. The error never quotes it.
    pub(super) fn read(&mut self, path: &Path, largest_mib: usize) -> Result<String, String> {
        let text = read(path, largest_mib)?;
        Arc::make_mut(&mut self.hashes).insert(path.into(), xxh3_128(text.as_bytes()));
        Ok(text)
    }

    /// For another path to a file that has been read.
    pub(super) fn add_alias(&mut self, path: &Path) {
        if !self.hashes.contains_key(path)
            && let Some(hash) = hash(path)
        {
            self.has_alias = true;
            Arc::make_mut(&mut self.hashes).insert(path.into(), hash);
        }
    }

    pub(super) fn add_glob(&mut self, glob: Glob) -> Matches {
        let matches = glob.matches();
        self.globs.push((glob, matches.clone()));
        matches
    }

    pub fn append(&mut self, more: Inputs) {
        self.files.extend(more.files);
        self.globs.extend(more.globs);
        self.has_alias |= more.has_alias;
        Arc::make_mut(&mut self.hashes).extend(Arc::unwrap_or_clone(more.hashes));
    }

    pub fn file_count(&self) -> usize {
        self.files.len()
    }

    /// The same files and patterns, as they are now.
    pub fn current(&self) -> Inputs {
        let (files, globs) = (self.files.iter(), self.globs.iter());
        Inputs {
            files: (files.map(|(path, _)| (path.clone(), Stamp::of(path)))).collect(),
            globs: (globs.map(|(glob, _)| (glob.clone(), glob.matches()))).collect(),
            hashes: self.hashes.clone(),
            has_alias: self.has_alias,
        }
    }

    /// [`Inputs::current`], if to read them again would give the same texts. It trusts no stamp, as
    /// two writes within a tick of the clock can leave the same one.
    pub fn if_unchanged(&self) -> Option<Inputs> {
        let current = self.current();
        let is_same =
            current.globs == self.globs && self.hashes.keys().all(|it| self.is_as_read(it));
        (is_same && !self.has_alias).then_some(current)
    }

    /// The files that have other contents now or are gone, and those that `include` would add.
    pub fn changed(&self) -> Vec<String> {
        let current = self.current();
        let both = self.files.iter().zip(&current.files);
        let touched = both.filter_map(|(read, now)| (read != now).then_some(&read.0));
        let edited = touched.filter(|path| !self.is_as_read(path));
        let known = HashSet::from_iter(self.files.iter().map(|(path, _)| path));
        let matched = (current.globs.iter()).flat_map(|(_, matches)| matches.iter().flatten());
        let added = matched.filter(|path| !known.contains(path));
        let mut changed = Vec::from_iter(edited.chain(added).map(|it| it.display().to_string()));
        changed.sort();
        changed.dedup();
        changed
    }

    fn is_as_read(&self, path: &Path) -> bool {
        (self.hashes.get(path)).is_some_and(|&read| hash(path) == Some(read))
    }
}

/// A pipe is not read: that would take its contents, or wait for them.
fn hash(path: &Path) -> Option<u128> {
    let text = path.is_file().then(|| read(path, LARGEST_TEXT_MIB))?;
    Some(xxh3_128(text.ok()?.as_bytes()))
}

/// A path with wildcards, which work as a shell's do: they skip names that start with a dot, such
/// as editors' drafts and the kubelet's copies, and `**` follows no link.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Glob {
    /// All that stands before the first wildcard.
    folder: PathBuf,
    segments: Vec<String>,
    /// The path itself names the folder, and does not just start from it.
    needs_folder: bool,
}

impl Glob {
    /// `None` if `path` has no wildcard. What looks like one in `base` is none.
    pub fn new(base: &Path, path: &str) -> Option<Glob> {
        let parts = || Path::new(path).components();
        let text = |part: Component| part.as_os_str().to_string_lossy().into_owned();
        let fixed = parts().position(|part| has_wildcard(&text(part)))?;
        let folder = base.components().chain(parts().take(fixed));
        let mut segments = Vec::from_iter(parts().skip(fixed).map(text));
        if segments.last().is_some_and(|last| last == "**") {
            segments.push("*".into());
        }
        Some(Glob {
            folder: folder.filter(|part| *part != Component::CurDir).collect(),
            segments,
            needs_folder: fixed > 0,
        })
    }

    /// In name order.
    fn matches(&self) -> Matches {
        // A misspelt or unmounted folder must not pass for an empty one.
        if self.needs_folder {
            list(&self.folder).map_err(|error| unreadable(&self.folder, error))?;
        }
        let mut files = Vec::new();
        walk(&self.folder, &self.segments, &mut files)?;
        files.sort();
        Ok(files)
    }
}

fn has_wildcard(segment: &str) -> bool {
    segment.contains(['*', '?', '['])
}

fn list(folder: &Path) -> io::Result<fs::ReadDir> {
    fs::read_dir(Path::new(".").join(folder))
}

/// Adds the files below `path` that match. `glob`'s own walk would follow links round a loop.
fn walk(path: &Path, segments: &[String], files: &mut Vec<PathBuf>) -> Result<(), String> {
    let is_absent = |error: &io::Error| matches!(error.kind(), NotFound | NotADirectory);
    let Some((segment, rest)) = segments.split_first() else {
        if !path.is_dir() && !path.symlink_metadata().is_err_and(|it| is_absent(&it)) {
            files.push(path.into());
        }
        return Ok(());
    };
    if !has_wildcard(segment) {
        return walk(&path.join(segment), rest, files);
    }
    let is_deep = segment == "**";
    let pattern = Pattern::new(if is_deep { "*" } else { segment });
    let pattern = pattern.map_err(|error| format!("the pattern is not valid: {}", error.msg))?;
    let options = MatchOptions {
        require_literal_leading_dot: true,
        ..MatchOptions::new()
    };
    let entries = match list(path).and_then(Iterator::collect::<io::Result<Vec<_>>>) {
        Err(error) if is_absent(&error) => return Ok(()),
        listed => listed.map_err(|error| unreadable(path, error))?,
    };
    if is_deep {
        walk(path, rest, files)?;
    }
    for entry in entries {
        let name = entry.file_name();
        if pattern.matches_with(&name.to_string_lossy(), options)
            && (!is_deep || entry.file_type().is_ok_and(|it| it.is_dir()))
        {
            walk(
                &path.join(name),
                if is_deep { segments } else { rest },
                files,
            )?;
        }
    }
    Ok(())
}

fn read(path: &Path, largest_mib: usize) -> Result<String, String> {
    let (mut bytes, limit) = (Vec::new(), largest_mib << 20);
    let length = File::open(path)
        .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| unreadable(path, error))?;
    if length > limit {
        return Err(unreadable(
            path,
            format!("it is larger than {largest_mib} MiB"),
        ));
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = memchr::memchr_iter(b'\n', valid).count() + 1;
        unreadable(
            path,
            format!("line {line} is not UTF-8; save the file as UTF-8"),
        )
    })
}

fn unreadable(path: &Path, cause: impl std::fmt::Display) -> String {
    format!("cannot read {}: {cause}", path.display())
}
