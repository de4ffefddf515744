//! What must hold for any bytes. Above all, nothing panics, hangs or runs out of memory.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::LazyLock;

use keopsc::ndarray::Array2;
use keopsc::solve::AnyModel;
use keopsc::{Args, Device, Engine, ErrorKind, Reduction};
use keopsc_cache::{Cache, Origin, Request};
use miette::NarratableReportHandler;
use sha2::{Digest, Sha256};

use crate::read::Content;
use crate::read::stored::Stored;

pub struct Target {
    pub name: &'static str,
    pub samples: fn() -> Vec<Vec<u8>>,
    pub check: fn(&[u8]),
}

pub const ALL: [Target; 4] = [
    Target { name: "formulas", samples: formulas, check: formula },
    Target { name: "tables", samples: tables, check: table },
    Target {
        name: "models",
        samples: || MODELS.map(|model| model[..model.len() - 32].to_vec()).into(),
        check: model,
    },
    Target { name: "cache", samples: entries, check: entry },
];

static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
    Engine::builder().device(Device::Interpreter).threads(1).memory(4 << 20).build().unwrap()
});

/// A refusal blames the input, and can be shown.
fn accepted<T>(outcome: keopsc::Result<T>) -> Option<T> {
    let show = |error: &keopsc::Error| {
        assert_eq!(error.kind(), ErrorKind::Input, "{error}");
        NarratableReportHandler::new().render_report(&mut String::new(), error).unwrap();
    };
    outcome.inspect_err(show).ok()
}

fn formulas() -> Vec<Vec<u8>> {
    let files = [
        include_str!("../tests/data/conformance/operators.jsonl"),
        include_str!("../tests/data/conformance/syntax.jsonl"),
    ];
    let cases = files.into_iter().flat_map(str::lines).map(serde_json::from_str::<serde_json::Value>);
    let texts = cases.map(|case| case.unwrap()["formula"].as_str().unwrap().into());
    texts.chain([b"d = SqDist(x,y); # far\nExp(-d/p)*b".to_vec()]).collect()
}

fn formula(bytes: &[u8]) {
    let Some(sum) = accepted(Reduction::sum(&String::from_utf8_lossy(bytes))) else { return };
    let points = Array2::from_shape_fn((2, 4), |(row, column)| 0.3 * column as f32 - row as f32);
    let args = Args::new().i("x", &points).j("y", &points).j("b", &[1.0, -2.0]).param("p", 0.5);
    let gradient =
        accepted(sum.gradient(["x", "p"], "e")).map(|gradient| (gradient, args.clone().with("e", 1.0)));
    for (reduction, args) in [(sum, args)].into_iter().chain(gradient) {
        let Some(mut plan) = accepted(ENGINE.plan(&reduction, &args)) else { return };
        let shapes: Vec<_> = (plan.run(&args).unwrap().into_iter())
            .map(|output| output.into_values().unwrap().shape().to_vec())
            .collect();
        assert_eq!(shapes, plan.output_shapes());
        assert!(plan.report().peak_bytes() <= plan.memory());
    }
}

fn tables() -> Vec<Vec<u8>> {
    let texts = [
        "1,2.5\n-3e2,inf\n",
        "Title\r\n\r\nx;y\r\n1,5;\"2,25\"\r\n3;4 # note\r\n",
        "\u{feff}sep=;\n;a;b\n0;1.0;nan\n1;−2D1;3\n",
        "\"\"\t\"x\"\n\"1\"\t1,234.5\n% end\n",
        "  1 2\n\n  3 4\n",
        "kind\n\"ox, \"\"wild\"\"\"\n'=1+1\n",
    ];
    let wide = [0xff, 0xfe].into_iter().chain(texts[1].encode_utf16().flat_map(u16::to_le_bytes)).collect();
    let header = "{'descr': '<f2', 'fortran_order': True, 'shape': (2, 1), }\n";
    let npy =
        [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header.as_bytes(), &[0, 60, 0, 64]].concat();
    texts.into_iter().map(Vec::from).chain([wide, npy]).collect()
}

fn table(bytes: &[u8]) {
    let source = || Content::new(Stored::Memory(bytes.into()), None, None);
    match source().and_then(|content| content.into_array(&"it")) {
        Ok(array) => {
            assert_eq!(array.values().count(), array.shape.iter().product::<usize>());
            assert!(array.values().count() <= bytes.len());
        }
        Err(failure) => assert!(failure.exit_code() == 2 && !failure.render(false).is_empty()),
    }
    if let Ok((frame, columns)) = source().and_then(Content::into_frame) {
        let values = crate::read::frame::array(&*frame, &columns).map(|array| array.values().count());
        assert!(values.unwrap_or(0) <= bytes.len());
    }
    if let Ok(labels) = source().and_then(|content| content.into_labels(2, &"it")) {
        assert!(matches!(labels.of_rows[..], [a, b] if (a.max(b) as usize) < labels.classes.len()));
    }
}

const MODELS: [&[u8]; 3] = [
    include_bytes!("../tests/data/model_v1.keopsc"),
    include_bytes!("../tests/data/model_v2_scaled.keopsc"),
    include_bytes!("../tests/data/model_v2_process.keopsc"),
];

/// The bytes get a right checksum, or little past it would be reached.
fn model(bytes: &[u8]) {
    accepted(AnyModel::read_from(bytes));
    let sealed = [bytes, &Sha256::digest(bytes)].concat();
    let mut saved = Vec::new();
    match accepted(AnyModel::read_from(&sealed[..])) {
        Some(AnyModel::F32(model)) => {
            let x = Array2::<f32>::ones((2, model.dim()));
            _ = (model.predict(&ENGINE, &x), model.predict_std(&ENGINE, &x));
            model.write_to(&mut saved).unwrap()
        }
        Some(AnyModel::F64(model)) => {
            _ = model.predict(&ENGINE, &Array2::<f64>::ones((2, model.dim())));
            model.write_to(&mut saved).unwrap()
        }
        _ => return,
    }
    AnyModel::read_from(&saved[..]).unwrap();
}

const REQUEST: Request = Request { source: "source", target: "sm_90", flags: &[] };

fn with_cache<R>(work: impl FnOnce(&Cache, &std::path::Path) -> R) -> R {
    let folder = tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o700)).tempdir().unwrap();
    work(&Cache::open(Some(folder.path())), &folder.path().join(format!("{}.keopsc", REQUEST.key())))
}

fn entries() -> Vec<Vec<u8>> {
    with_cache(|cache, path| {
        cache.put(&REQUEST, b"code", &Origin { compiler: "cc", label: "a kernel", pinned: false }).unwrap();
        vec![fs::read(path).unwrap()]
    })
}

fn entry(bytes: &[u8]) {
    with_cache(|cache, path| {
        fs::write(path, bytes).unwrap();
        assert!(cache.get(REQUEST.key()).is_none_or(|payload| payload == b"code"));

        // With right lengths and a right checksum, any bytes reach the reader of the manifest.
        let (manifest, payload) = bytes.get(56..).unwrap_or(bytes).split_at(bytes.len().saturating_sub(60));
        let preamble =
            [*b"KEOPSC01", (manifest.len() as u64).to_le_bytes(), (payload.len() as u64).to_le_bytes()];
        let hex = REQUEST.key().to_string();
        let key: Vec<u8> =
            (0..32).map(|place| u8::from_str_radix(&hex[2 * place..][..2], 16).unwrap()).collect();
        let checksum = Sha256::digest([&key, preamble.as_flattened(), manifest, payload].concat());
        fs::write(path, [preamble.as_flattened(), &checksum, manifest, payload].concat()).unwrap();
        let listed = cache.list().unwrap().len();
        assert_eq!(cache.get(REQUEST.key()).as_deref(), (listed == 1).then_some(payload));
    })
}
