//! `keopsc completions`.

use clap::CommandFactory;
use clap_complete::Shell;

use crate::failure::Result;
use crate::options::CommandLine;
use crate::write::destination::print;

pub fn execute(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut CommandLine::command(), "keopsc", &mut script);
    print(&String::from_utf8_lossy(&script))
}
