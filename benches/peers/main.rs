//! Measures evenkeel beside HAProxy and nginx. `benches/README.md` has the method and the options.

mod certificates;
mod dialect;
mod feature;
mod groups;
mod lab;
mod origin;
mod process;
mod proxy;
mod relay;
mod services;
mod simulator;
mod table;
mod traffic;
mod workloads;

use std::process::ExitCode;
use std::{env, fs};

use regex::RegexSet;

use groups::Case;
use lab::Lab;
use table::{Row, line};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/performance.md");

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run() -> Result<ExitCode> {
    let (flags, words): (Vec<_>, Vec<_>) =
        env::args().skip(1).partition(|arg| arg.starts_with("--"));
    if let ([flag], [file]) = (&flags[..], &words[..])
        && flag == "--relay"
    {
        let addrs: Vec<_> = serde_json::from_str(&fs::read_to_string(file)?)?;
        let (listen, backends) = addrs.split_first().ok_or("no address")?;
        relay::serve(*listen, backends)?;
    }
    // `cargo test --all-targets` runs this program too, without the flag.
    if !flags.iter().any(|flag| flag == "--bench") {
        return Ok(ExitCode::SUCCESS);
    }
    let wanted = RegexSet::new(&words)?;
    let all = groups::all();
    let is_wanted = |case: &&Case| wanted.is_empty() || wanted.is_match(&case.id);
    let cases: Vec<_> = all.iter().filter(is_wanted).collect();
    if cases.is_empty() {
        return Err("no case matches; --list names them all".into());
    }
    let writes = match (flags.iter().map(String::as_str)).find(|flag| *flag != "--bench") {
        None => false,
        Some("--write") => true,
        Some("--list") => {
            cases.iter().for_each(|case| println!("{}", case.id));
            return Ok(ExitCode::SUCCESS);
        }
        Some(flag) => return Err(format!("unknown option {flag}; see benches/README.md").into()),
    };

    let mut lab = Lab::from_environment()?;
    println!("{}", lab.describe()?);
    let mut void = 0;
    for cases in cases.chunk_by(|a, b| a.table == b.table) {
        let table = cases[0].table;
        table.print_head();
        let measured: Vec<_> = cases.iter().filter_map(|it| measure(&lab, it)).collect();
        void += cases.len() - measured.len();
        let is_whole = measured.len() == all.iter().filter(|it| it.table == table).count();
        if writes && is_whole {
            let page = table.put_into(&fs::read_to_string(PAGE)?, &measured.concat());
            fs::write(PAGE, page)?;
        } else if writes {
            eprintln!("This table lacks rows, so it is not written.");
        }
    }
    if void > 0 || env::var_os("KEEP").is_some() {
        eprintln!(
            "Configurations and logs are kept in {}",
            lab.keep().display()
        );
    }
    Ok(if void > 0 {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

/// Prints its rows, and gives them unless it is void.
fn measure(lab: &Lab, case: &Case) -> Option<Vec<Row>> {
    match (case.run)(lab) {
        Ok(rows) => {
            rows.iter().for_each(|row| println!("{}", line(row)));
            Some(rows)
        }
        Err(error) => {
            println!("{}", line(&[&case.id, "void"]));
            eprintln!("{}: {error}", case.id);
            None
        }
    }
}
