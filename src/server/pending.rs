//! Seams for the parts that are not built yet. Each is replaced as its part arrives.

pub mod sim {
    #[derive(clap::Args)]
    pub struct Args {}
    pub fn run(_: Args) -> Result<(), String> {
        Err("the simulator is not built yet".into())
    }
}
