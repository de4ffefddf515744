//! `keopsc cache`.

use indicatif::{BinaryBytes, HumanDuration};
use keopsc_cache::{Cache, DEFAULT_MAX_BYTES, EntryInfo, Removed};

use crate::failure::{Failure, Result, counted};
use crate::options::CacheAction;
use crate::write::destination::print;

/// Enough of a key to find its file by.
const KEY_DIGITS: usize = 12;
const LONGEST_LABEL: usize = 80;

pub fn execute(action: &CacheAction) -> Result<()> {
    let cache = Cache::open(None);
    match action {
        CacheAction::List => {
            let entries = cache.list()?;
            let lines: String = entries.iter().map(line).collect();
            print(&format!("{lines}{}\n", summary(&cache, &entries)))
        }
        CacheAction::Verify => verify(&cache),
        CacheAction::Prune { max_size } => {
            print_removed(cache.prune(max_size.map_or(DEFAULT_MAX_BYTES, |bytes| bytes as u64))?)
        }
        CacheAction::Clear => print_removed(cache.clear()?),
    }
}

/// `3 kernels, 48.00 KiB, in /home/me/.cache/keopsc`.
pub fn summary(cache: &Cache, entries: &[EntryInfo]) -> String {
    let bytes = BinaryBytes(entries.iter().map(|entry| entry.bytes).sum());
    let place = cache.dir().map_or("memory".into(), |folder| folder.display().to_string());
    format!("{}, {bytes}, in {place}", counted(entries.len(), "kernel"))
}

fn line(entry: &EntryInfo) -> String {
    let label = entry.label.split_whitespace().collect::<Vec<_>>().join(" ").replace(char::is_control, "");
    format!(
        "{:.KEY_DIGITS$}  {:<9}  {:>10}  {:<6}  {:>14}  {label:.LONGEST_LABEL$}\n",
        entry.key.to_string(),
        entry.target,
        BinaryBytes(entry.bytes).to_string(),
        if entry.pinned { "pinned" } else { "" },
        format!("{} ago", HumanDuration(entry.last_used.elapsed().unwrap_or_default())),
    )
}

fn verify(cache: &Cache) -> Result<()> {
    let verified = cache.verify()?;
    let lines: String =
        verified.damaged.iter().map(|path| format!("damaged: {}\n", path.display())).collect();
    print(&format!("{lines}{} sound, {} damaged\n", verified.sound, verified.damaged.len()))?;
    match verified.damaged.len() {
        0 => Ok(()),
        count => Err(Failure::job(format!("the cache holds {}", counted(count, "damaged kernel")))
            .fix("runs never load them; `keopsc cache prune` removes them")),
    }
}

fn print_removed(removed: Removed) -> Result<()> {
    print(&format!("removed {}, {}\n", counted(removed.entries, "kernel"), BinaryBytes(removed.bytes)))
}
