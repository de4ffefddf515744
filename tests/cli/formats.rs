//! Columns by name, the formats of files, grids and pictures.

use std::io::{Cursor, Write};
use std::sync::Arc;

use flate2::write::GzEncoder;
use parquet::basic::Compression;
use parquet::data_type::DoubleType;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use zip::write::SimpleFileOptions;

use crate::support::{Sandbox, assert_mentions};

const POINTS: [f64; 6] = [1.0, 2.0, 3.0, 4.0, 5.0, 6.5];
const TABLE: &str = "name,x,y,z\n\"a, b\",1,2,3\nc,4,5,6.5\n";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zip(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in members {
        archive.start_file(*name, SimpleFileOptions::default()).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn parquet() -> Vec<u8> {
    let schema = "message points { required double z; required double x; required double y; }";
    let schema = Arc::new(parquet::schema::parser::parse_message_type(schema).unwrap());
    let properties = Arc::new(WriterProperties::builder().set_compression(Compression::SNAPPY).build());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, properties).unwrap();
    let mut group = writer.next_row_group().unwrap();
    for axis in [2, 0, 1] {
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<DoubleType>().write_batch(&[POINTS[axis], POINTS[axis + 3]], None, None).unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    writer.into_inner().unwrap()
}

fn ply(format: &str, body: &[u8]) -> Vec<u8> {
    let vertex = "element vertex 2\nproperty float x\nproperty float y\nproperty float z\nproperty uchar red";
    let header = format!(
        "ply\nformat {format} 1.0\n{vertex}\nelement face 1\nproperty list uchar int vertex_indices\nend_header\n"
    );
    [header.as_bytes(), body].concat()
}

#[test]
fn every_format_gives_the_same_points_and_names_its_damage() {
    let sandbox = Sandbox::new();
    sandbox.save("x.npy", &[2, 3], POINTS);
    let npy = std::fs::read(sandbox.path("x.npy")).unwrap();
    let vertices = |bytes: fn(f32) -> [u8; 4]| -> Vec<u8> {
        POINTS
            .chunks(3)
            .flat_map(|point| point.iter().flat_map(|&value| bytes(value as f32)).chain([9]))
            .collect()
    };
    for (bytes, columns) in [
        (gzip(TABLE.as_bytes()), ":x..z"),
        (gzip(&npy), ":1-3"),
        (zip(&[("other.npy", b""), ("points.npy", &npy)]), ":points"),
        (zip(&[("points.csv", TABLE.as_bytes())]), ":X,y,4"),
        (parquet(), ":x,y,z"),
        (ply("ascii", b"1 2 3 9\n4 5 6.5 9\n"), ""),
        ([b"\xef\xbb\xbf", &ply("ascii", b"1 2 3 9\n4 5 6.5 9\n")[..]].concat(), ""),
        (ply("binary_little_endian", &vertices(f32::to_le_bytes)), ""),
        (ply("binary_big_endian", &vertices(f32::to_be_bytes)), ""),
        (b"1\n1 2 3 -800 0 0 0\n1\n4 5 6.5 -900 0 0 0\n".into(), ""),
        (b"2\nhydrogen chloride\nH 1 2 3\nCl 4 5 6.5\n".into(), ""),
    ] {
        sandbox.write("points", &bytes);
        assert_eq!(sandbox.run(&format!("x --i x=points{columns}")).numbers(), POINTS, "{bytes:?}");
        sandbox.write("points", &bytes[..bytes.len() - 7]);
        sandbox.run(&format!("x --i x=points{columns}")).fails(2, &["points"]);
    }
    sandbox.write("a.npz", zip(&[("x.npy", &npy), ("y.npy", &npy)]));
    sandbox.run("x --i x=a.npz").fails(2, &["FILE:NAME", "`x`, `y`"]);
    sandbox.write("a.xlsx", zip(&[("[Content_Types].xml", b"")]));
    sandbox.run("x --i x=a.xlsx").fails(2, &["Excel"]);
}

#[test]
fn a_file_that_expands_past_the_limit_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("zeros.gz", gzip(&b"0,0\n".repeat(1 << 18)).repeat(1000));
    sandbox.run("x --i x=zeros.gz").fails(2, &["expands to over 256 MiB"]);
}

#[test]
fn the_same_names_in_another_order_are_matched() {
    let sandbox = Sandbox::new();
    sandbox.write("a.csv", "lon,lat\n10,50\n");
    sandbox.write("b.csv", "town,LAT,lon\nUlm,50,10\n");
    sandbox.write("c.csv", "lat,lon\n50,10\n");
    sandbox.write("d.csv", "Lat,Lon_\n50,10\n");
    for y in ["b.csv:lat,lon", "c.csv", "d.csv"] {
        let outcome = sandbox.run(&format!("SqDist(x,y) --i x=a.csv --j y={y}"));
        assert_eq!(outcome.stdout, "0.0\n");
        assert_mentions(&outcome.stderr, &["matched by name"]);
    }
    sandbox.shell("cat b.csv | \"$0\" run x-y --i x=-:lat --j y=-:lon").prints("40.0\n");
    sandbox.run("x --i x=a.csv:lon -o a.csv").fails(2, &["overwrite"]);
    sandbox.run("x --i x=a.csv -o out.tsv").prints("");
    assert_eq!(sandbox.read("out.tsv"), "10.0\t50.0\n");
}

#[test]
fn a_column_for_each_gene_is_matched_by_name() {
    let sandbox = Sandbox::new();
    let table = |name: &str, genes: Vec<usize>| {
        let line =
            |prefix: &str| genes.iter().map(|gene| format!("{prefix}{gene}")).collect::<Vec<_>>().join(",");
        format!("{}\n{}\n", line(name), line("0."))
    };
    sandbox.write("a.csv", table("gene_", (0..60_000).collect()));
    sandbox.write("b.csv", table("Gene ", (0..60_000).rev().collect()));
    let outcome = sandbox.run("Sum(Abs(x-y)) --i x=a.csv --j y=b.csv");
    assert_eq!(outcome.stdout, "0.0\n");
    assert!(outcome.stderr.contains("matched by name") && outcome.stderr.len() < 2000);
}

#[test]
fn a_row_with_one_cell_too_many_is_read_only_if_that_is_its_name() {
    let sandbox = Sandbox::new();
    sandbox.write("x.csv", "\"a\" \"b\"\n\"1\" 5 6\n\"2\" 7 8\n");
    sandbox.run("x --i x=x.csv:a").prints("5.0\n7.0\n");
    for text in ["a,b\n7,5,2\n3,25,4\n", "a, b, c\n1, 5, \"x, y\"\n2, 6, \"x, y\"\n"] {
        sandbox.write("x.csv", text);
        sandbox.run("x --i x=x.csv:a").fails(2, &["line 2", "cells, but the table has"]);
    }
}

#[test]
fn a_header_of_numbers_is_settled_by_the_option() {
    let sandbox = Sandbox::new();
    sandbox.write("x.csv", "400,410\n0.5,0.25\n0.5,0.75\n");
    for x in ["x.csv", "x.csv:1-2"] {
        sandbox.run(&format!("x --j x={x}")).fails(2, &["--header yes"]);
        sandbox.run(&format!("x --j x={x} --header yes")).prints("1.0,1.0\n");
        sandbox.run(&format!("x --j x={x} --header no")).prints("401.0,411.0\n");
    }
    sandbox.run("x --j x=x.csv:410 --header yes").prints("1.0\n");
}

#[test]
fn values_on_a_grid_make_a_picture_with_north_up() {
    let sandbox = Sandbox::new();
    sandbox.run("x --i x=grid:0:1:3,5:6:2").prints("0.0,5.0\n0.5,5.0\n1.0,5.0\n0.0,6.0\n0.5,6.0\n1.0,6.0\n");
    sandbox.run("Sum(x) --i x=grid:0:1:3,5:6:2 -o map.png").prints("");
    let mut reader =
        png::Decoder::new(Cursor::new(std::fs::read(sandbox.path("map.png")).unwrap())).read_info().unwrap();
    let mut pixels = [0; 24];
    assert_eq!(reader.next_frame(&mut pixels).unwrap().width, 3);
    // The ends of viridis, at the top right and the bottom left.
    assert_eq!((&pixels[8..12], &pixels[12..16]), (&[253, 231, 37, 255][..], &[68, 1, 84, 255][..]));
    sandbox.run("x --i x=grid:0:1:3,5:6:2 -o map.png").fails(2, &["one value for each"]);
    sandbox.run("x --i x=1,2 -o map.png").fails(2, &["grid of two axes"]);
    sandbox.run("x --i x=grid:0:1").fails(2, &["FIRST:LAST:COUNT"]);
}
