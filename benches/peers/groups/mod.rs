//! Every case, in the order of the report.

mod cpu;
mod edge;
mod failures;
mod floor;
mod http3;
mod incidents;
mod latency;
mod memory;
mod overload;
mod reloads;
mod scale;
mod tail;

use crate::Result;
use crate::lab::Lab;
use crate::table::{Row, Table};
use crate::workloads;

type Run = Box<dyn Fn(&Lab) -> Result<Vec<Row>>>;

pub struct Case {
    pub id: String,
    pub table: Table,
    pub run: Run,
}

impl Case {
    fn new(id: &str, table: Table, run: impl Fn(&Lab) -> Result<Vec<Row>> + 'static) -> Self {
        Self {
            id: id.into(),
            table,
            run: Box::new(run),
        }
    }
}

pub fn all() -> Vec<Case> {
    let groups = [
        floor::cases(),
        cpu::cases("target", "CPU per request: targets", workloads::targets()),
        http3::cases(),
        memory::cases(),
        cpu::cases(
            "traffic",
            "CPU per request: other traffic",
            workloads::traffic(),
        ),
        cpu::cases(
            "feature",
            "CPU per request: features",
            workloads::features(),
        ),
        cpu::cases(
            "algorithm",
            "CPU per request: algorithms",
            workloads::algorithms(),
        ),
        cpu::cases(
            "body",
            "CPU per request: compression, files and buffering",
            workloads::bodies(),
        ),
        edge::cases(),
        cpu::worker_cases(),
        latency::cases(),
        scale::cases(),
        reloads::cases(),
        failures::cases(),
        incidents::cases(),
        overload::cases(),
        tail::cases(),
    ];
    groups.into_iter().flatten().collect()
}
