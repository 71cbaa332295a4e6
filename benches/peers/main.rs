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

use regex::RegexSet;

use lab::Lab;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run() -> Result<ExitCode> {
    let (flags, filters): (Vec<_>, Vec<_>) = std::env::args()
        .skip(1)
        .partition(|arg| arg.starts_with("--"));
    if let ([flag], [file]) = (&flags[..], &filters[..])
        && flag == "--relay"
    {
        let addrs = std::fs::read_to_string(file)?;
        let addrs: Vec<_> = serde_json::from_str(&addrs)?;
        let (listen, backends) = addrs.split_first().ok_or("no address")?;
        relay::serve(*listen, backends)?;
    }
    // `cargo test --all-targets` runs this program too, without the flag.
    if !flags.iter().any(|flag| flag == "--bench") {
        return Ok(ExitCode::SUCCESS);
    }
    let wanted = RegexSet::new(&filters)?;
    let mut cases = groups::all();
    cases.retain(|case| wanted.is_empty() || wanted.is_match(&case.id));
    if cases.is_empty() {
        return Err("no case matches; --list names them all".into());
    }
    match flags
        .iter()
        .find(|flag| *flag != "--bench")
        .map(String::as_str)
    {
        None => {}
        Some("--list") => {
            cases.iter().for_each(|case| println!("{}", case.id));
            return Ok(ExitCode::SUCCESS);
        }
        Some(flag) => return Err(format!("unknown option {flag}; see benches/README.md").into()),
    }

    let mut lab = Lab::from_environment()?;
    println!("{}", lab.describe()?);
    let (mut open_table, mut void) = (None, 0);
    for case in cases {
        if open_table.replace(case.table) != Some(case.table) {
            case.table.print_head();
        }
        match (case.run)(&lab) {
            Ok(rows) => rows.iter().for_each(|row| table::print_row(row)),
            Err(error) => {
                void += 1;
                table::print_row(&[case.id.clone(), "void".into()]);
                eprintln!("{}: {error}", case.id);
            }
        }
    }
    if void > 0 || std::env::var_os("KEEP").is_some() {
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
