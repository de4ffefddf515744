//! Lists the places where NVRTC may be. Nothing here loads or runs anything.

use std::path::{Path, PathBuf};

use crate::environment::folders;
use crate::os::NVRTC as SYSTEM_NAMES;

/// Where a toolkit or a conda environment keeps its libraries.
const TOOLKIT_FOLDERS: [&str; 4] = ["lib64", "lib", "lib/*-linux-gnu", "targets/*/lib"];

/// Where a Python installation keeps its packages.
const SITE_FOLDERS: [&str; 4] = [
    "lib/python3*/site-packages",
    "lib64/python3*/site-packages",
    "local/lib/python3*/dist-packages",
    "lib/python3*/dist-packages",
];

/// Where the wheels for CUDA 13 and for CUDA 12 put NVRTC.
const WHEEL_FOLDERS: [&str; 2] = ["nvidia/cu[0-9]*/lib", "nvidia/cuda_nvrtc/lib"];

/// Every candidate, best first. The search goes only as far as the iterator is read.
pub(super) fn everywhere() -> impl Iterator<Item = PathBuf> {
    let toolkits = ["CUDA_HOME", "CUDA_PATH"]
        .into_iter()
        .flat_map(folders)
        .chain(matching(Path::new("/"), &["usr/local/cuda", "usr/local/cuda-*", "opt/cuda"]))
        .flat_map(|root| in_toolkit(&root));
    let conda = folders("CONDA_PREFIX").into_iter().flat_map(|root| [in_toolkit(&root), in_python(&root)]);
    let user_bases = folders("PYTHONUSERBASE")
        .into_iter()
        .chain(folders("HOME").into_iter().map(|home| home.join(".local")));
    let pythons = folders("VIRTUAL_ENV")
        .into_iter()
        .chain(folders("PATH").into_iter().flat_map(|folder| python_prefixes(&folder)))
        .chain(user_bases)
        .flat_map(|prefix| in_python(&prefix));
    toolkits
        .chain(SYSTEM_NAMES.map(PathBuf::from))
        .chain(conda.flatten())
        .chain(pythons)
        .chain(folders("PYTHONPATH").into_iter().flat_map(|site| in_site(&site)))
}

/// The candidates at a place that the user named: a library, its folder, a toolkit or a Python environment.
pub(super) fn at(place: &Path) -> Vec<PathBuf> {
    match std::path::absolute(place) {
        Ok(file) if file.is_file() => vec![file],
        Ok(folder) => {
            [in_folder, in_toolkit, in_site, in_python].iter().flat_map(|list| list(&folder)).collect()
        }
        Err(_) => Vec::new(),
    }
}

/// A copy in `./.venv`, to suggest but never to load: the folder may be a stranger's, freshly unpacked.
pub(super) fn in_current_folder() -> Option<PathBuf> {
    in_python(&std::env::current_dir().ok()?.join(".venv")).into_iter().next()
}

/// The major version that the name of a library, or of the file that it links to, declares.
pub(super) fn declared_major(library: &Path) -> Option<u32> {
    let major = |path: &Path| {
        path.file_name()?.to_str()?.strip_prefix("libnvrtc.so.")?.split('.').next()?.parse().ok()
    };
    major(library).or_else(|| major(&library.canonicalize().ok()?))
}

/// The installations behind a folder of `PATH`, if it holds a Python.
fn python_prefixes(folder: &Path) -> Vec<PathBuf> {
    let python = ["python3", "python"].into_iter().find_map(|name| folder.join(name).canonicalize().ok());
    let (Some(python), Some(parent)) = (python, folder.parent()) else { return Vec::new() };
    if folder.ends_with("shims") {
        // The layouts of pyenv, and of asdf and mise.
        return matching(parent, &["versions/*", "installs/python/*"]);
    }
    let linked = python.ancestors().nth(2).filter(|&prefix| prefix != parent);
    [parent].into_iter().chain(linked).map(Path::to_owned).collect()
}

fn in_toolkit(root: &Path) -> Vec<PathBuf> {
    matching(root, &TOOLKIT_FOLDERS).iter().flat_map(|folder| in_folder(folder)).collect()
}

fn in_python(prefix: &Path) -> Vec<PathBuf> {
    matching(prefix, &SITE_FOLDERS).iter().flat_map(|site| in_site(site)).collect()
}

fn in_site(site: &Path) -> Vec<PathBuf> {
    matching(site, &WHEEL_FOLDERS).iter().flat_map(|folder| in_folder(folder)).collect()
}

fn in_folder(folder: &Path) -> Vec<PathBuf> {
    matching(folder, &["libnvrtc.so.[0-9]*", "libnvrtc.so"])
}

/// The paths under `root` that match each pattern in turn, highest version first.
fn matching(root: &Path, patterns: &[&str]) -> Vec<PathBuf> {
    let Some(root) = root.to_str().map(glob::Pattern::escape) else { return Vec::new() };
    let root = root.trim_end_matches('/');
    let matches = |pattern| {
        let mut paths: Vec<_> =
            glob::glob(&format!("{root}/{pattern}")).into_iter().flatten().flatten().collect();
        paths.sort_by_cached_key(|path| std::cmp::Reverse(numbers_in(path)));
        paths
    };
    patterns.iter().flat_map(matches).collect()
}

fn numbers_in(path: &Path) -> Vec<u64> {
    path.to_string_lossy()
        .split(|c: char| !c.is_ascii_digit())
        .filter_map(|digits| digits.parse().ok())
        .collect()
}
