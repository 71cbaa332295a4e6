//! `${NAME}` and `${NAME:-default}` in strings. `$${` is a literal `${`.

use std::borrow::Cow;

/// The error is a message and its cure. Values from the environment are not expanded again.
pub(super) fn expand(
    text: &str,
    env: fn(&str) -> Option<String>,
) -> Result<Cow<'_, str>, (String, String)> {
    if !text.contains("${") {
        return Ok(text.into());
    }
    let malformed = |what: &str| {
        let help = "write `${NAME}` or `${NAME:-default}`, or `$${` for the text `${`";
        (what.to_owned(), help.to_owned())
    };
    let (mut out, mut rest, mut unset) = (String::new(), text, Vec::new());
    while let Some((before, after)) = rest.split_once("${") {
        out.push_str(before);
        if before.ends_with('$') {
            out.push('{');
            rest = after;
            continue;
        }
        let inside;
        (inside, rest) = (after.split_once('}')).ok_or_else(|| malformed("`${` is not closed"))?;
        let (name, default) = match inside.split_once(":-") {
            Some((name, default)) => (name, Some(default)),
            None => (inside, None),
        };
        let in_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
        if name.is_empty() || !name.chars().all(in_name) {
            return Err(malformed(&format!("`{name}` is not a variable's name")));
        }
        if inside.contains("${") {
            return Err(malformed("a default cannot hold another variable"));
        }
        // As in a shell, the default also stands in for an empty value.
        let value = env(name).filter(|value| !value.is_empty() || default.is_none());
        match value.as_deref().or(default) {
            Some(value) => out.push_str(value),
            None => unset.push(name),
        }
    }
    let message = match unset[..] {
        [] => return Ok((out + rest).into()),
        [name] => format!("environment variable `{name}` is not set"),
        _ => format!("environment variables `{}` are not set", unset.join("`, `")),
    };
    let help = format!("set it, or give a default: `${{{}:-default}}`", unset[0]);
    Err((message, help))
}
