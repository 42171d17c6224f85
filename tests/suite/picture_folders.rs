//! Folders of pictures as people have them: nested, linked, of mixed formats and with other files between.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use burn_tile_examples::pictures;
use image::codecs::jpeg::JpegEncoder;
use image::{ExtendedColorType, GrayImage, ImageBuffer, ImageEncoder, ImageFormat, Luma, LumaA, Rgb, RgbImage};
use tempfile::TempDir;

use crate::process::{Cache, as_child};

fn place(root: &Path, name: &str) -> PathBuf {
    let path = root.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    path
}

/// Two pictures in each of the folders, which spaces separate.
fn tree(folders: &str) -> TempDir {
    let root = TempDir::new().unwrap();
    for folder in folders.split(' ') {
        for name in ["a.png", "b.png"] {
            GrayImage::new(2, 2).save(place(root.path(), &format!("{folder}/{name}"))).unwrap();
        }
    }
    root
}

/// Each class with its count of pictures, or the error.
fn census(root: &Path) -> String {
    match pictures::read(root, 2) {
        Ok(read) => {
            let count = |label| read.all.iter().filter(|it| it.label == label).count();
            Vec::from_iter(read.classes.iter().enumerate().map(|(label, name)| format!("{name}:{}", count(label))))
                .join(" ")
        }
        Err(error) => format!("{error:#}"),
    }
}

#[track_caller]
fn assert_names(message: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn dates_splits_and_wrappers_are_not_classes() {
    for (folders, classes) in [
        ("cat/2023 dog/2024", "cat:2 dog:2"),
        ("cat/2023 cat/2024 dog/2023 dog/2024", "cat:4 dog:4"),
        ("cat cat/2023/07/14 dog/2024-01-31 dog/20240201", "cat:4 dog:4"),
        ("2023/cat 2024/cat 2024/dog", "cat:4 dog:2"),
        ("train/cat train/dog test/cat", "cat:4 dog:2"),
        ("pets/seg_train/seg_train/cat pets/seg_test/seg_test/dog", "cat:2 dog:2"),
        ("batch1/cat batch2/cat batch2/dog", "cat:4 dog:2"),
        ("Training/cat/2023 Validation/dog/2024", "cat:2 dog:2"),
        ("cat/train cat/test dog/train", "cat:4 dog:2"),
        ("train/cat/images train/dog/images", "cat:2 dog:2"),
        ("train/0 train/1 test/0", "0:4 1:2"),
        ("train/1950 train/1960 test/1950", "1950:4 1960:2"),
        ("train/train train/car test/train", "car:2 train:4"),
        ("train/2023 car/2024", "car:2 train:2"),
    ] {
        assert_eq!(census(tree(folders).path()), classes, "{folders}");
    }
}

#[test]
fn an_ambiguous_folder_is_refused_until_its_classes_are_listed() {
    for (folders, doubt, classes) in [
        ("cat/indoor cat/park dog/indoor", "`cat`, `dog`, or `indoor`, `park`", "cat:4 dog:2"),
        ("cat/summer dog/winter", "`cat`, `dog`, or `summer`, `winter`", "cat:2 dog:2"),
        ("anna/cat anna/dog ben/cat", "`anna`, `ben`, or `cat`, `dog`", "cat:4 dog:2"),
        ("cat cat/more dog", "`cat`, `dog`, or `cat`, `dog`, `more`", "cat:4 dog:2"),
    ] {
        let root = tree(folders);
        assert_names(&census(root.path()), &["is ambiguous", doubt, "classes.txt"]);
        fs::write(root.path().join("classes.txt"), "\u{feff}dog\r\n\r\ncat \r\n").unwrap();
        assert_eq!(census(root.path()), classes);
    }
    assert_names(&census(tree("train test").path()), &["`test`, `train` are named like parts"]);

    let root = tree("train/cat train/dog test");
    for (list, cause) in [
        ("cat\ndog", "no class for the pictures in test"),
        ("cat\ndog\ntest\ntrain", "train/cat would be of `cat`, `train`"),
        ("cat\ndog\ntest\nowl", "no pictures of `owl`"),
    ] {
        fs::write(root.path().join("classes.txt"), list).unwrap();
        assert_names(&census(root.path()), &["classes.txt", cause]);
    }
}

#[test]
fn a_picture_is_decoded_by_its_bytes_whatever_its_name() {
    use ImageFormat::{Gif, Jpeg, Png, Pnm, Tiff, WebP};
    let (root, colour) = (TempDir::new().unwrap(), [200, 100, 50]);
    let files =
        [("webp", WebP), ("TIF", Tiff), ("jfif", Jpeg), ("gif", Gif), ("ppm", Pnm), ("jpg", Png), ("heic", Jpeg)];
    for (extension, format) in files.into_iter().chain([("jpg_large", Jpeg), ("", Png)]) {
        let picture = RgbImage::from_pixel(8, 8, Rgb(colour));
        for stem in ["a", "b"] {
            let path = place(root.path(), &format!("as-{extension}/{stem}")).with_extension(extension);
            picture.save_with_format(path, format).unwrap();
        }
    }
    let read = pictures::read(root.path(), 2).unwrap();
    assert_eq!((read.classes.len(), read.all.len()), (9, 18));
    for picture in &read.all {
        let is_near = |(got, want): (&f32, &u8)| (got * 255.0 - f32::from(*want)).abs() < 3.0;
        assert!(picture.pixels.iter().zip(colour.iter().cycle()).all(is_near), "{}", read.classes[picture.label]);
    }
}

#[test]
fn grey_keeps_its_level_and_lies_on_white() {
    let root = tree("dog");
    ImageBuffer::from_pixel(3, 3, LumaA([0x4000u16, 0x8000])).save(place(root.path(), "cat/a.png")).unwrap();
    let pixels = &pictures::read(root.path(), 2).unwrap().all[0].pixels;
    assert!(pixels.iter().all(|value| (value - 0.625).abs() < 1e-3), "{pixels:?}");
}

#[test]
fn a_photograph_is_turned_as_its_camera_says() {
    // A little-endian TIFF header and one entry: the orientation, tag 0x112, is 6, a quarter turn clockwise.
    const TURNED: &[u8] = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";
    let (root, white_on_the_left) =
        (tree("dog"), GrayImage::from_fn(16, 16, |x, _| Luma([if x < 8 { 255 } else { 0 }])));
    let mut encoder = JpegEncoder::new(File::create(place(root.path(), "cat/a.jpg")).unwrap());
    encoder.set_exif_metadata(TURNED.into()).unwrap();
    encoder.write_image(&white_on_the_left, 16, 16, ExtendedColorType::L8).unwrap();
    let pixels = &pictures::read(root.path(), 2).unwrap().all[0].pixels;
    assert_eq!(Vec::from_iter(pixels.pixels().map(|pixel| pixel[0] > 0.5)), [true, true, false, false]);
}

#[test]
fn links_give_each_picture_once() {
    let outer = tree("pets/cat pets/dog elsewhere/owl unrelated");
    let root = outer.path().join("pets");
    for (link, target) in [
        ("cat/up", ".."),
        ("cat/above", "../.."),
        ("cat/friend", "../dog"),
        ("dog/friend", "../cat"),
        ("cat/again.png", "../dog/a.png"),
        ("cat/itself", "itself"),
        ("alias", "dog"),
        ("owl", "../elsewhere/owl"),
        ("owl-again", "../elsewhere/owl"),
    ] {
        symlink(target, root.join(link)).unwrap();
    }
    assert_eq!(census(&root), "cat:2 dog:2 owl:2");
    symlink("pets", outer.path().join("shortcut")).unwrap();
    assert_eq!(census(&outer.path().join("shortcut")), "cat:2 dog:2 owl:2");

    // As git-annex keeps its files.
    GrayImage::new(2, 2).save_with_format(place(&root, ".store/blob"), ImageFormat::Png).unwrap();
    symlink("../.store/blob", root.join("dog/c.png")).unwrap();
    assert_eq!(census(&root), "cat:2 dog:3 owl:2");
}

#[test]
fn a_picture_that_cannot_be_decoded_is_named() {
    for (name, bytes, cause) in [
        ("IMG_1.HEIC", &b"\0\0\0\x18ftypheic"[..], "convert it"),
        ("c.avif", b"\0\0\0\x1cftypavif", "convert it"),
        ("page.jpg", b"<html>", "cannot decode"),
        ("vast.pgm", b"P5 2000000 2000000 255 ", "limit"),
    ] {
        let root = tree("cat dog");
        fs::write(root.path().join("dog").join(name), bytes).unwrap();
        assert_names(&census(root.path()), &[name, cause]);
    }
}

#[test]
fn whatever_is_left_out_is_listed() {
    const STRAYS: [(&str, &str); 7] = [
        ("README.md", "README.md and 1 more: not in a class's folder"),
        ("preview.gif", "not in a class's folder"),
        ("cat/.DS_Store", ".DS_Store and 1 more: hidden"),
        ("cat/._a.png", "hidden"),
        ("cat/Thumbs.db", "Thumbs.db: not a picture (.db)"),
        ("cat/a.heic", "a.heic: its copy in another format is read"),
        ("dog/notes.txt", "notes.txt: not a picture (.txt)"),
    ];
    as_child(|_| {
        let root = tree("cat dog");
        for (name, _) in STRAYS {
            fs::write(root.path().join(name), "BM, as a bitmap begins").unwrap();
        }
        symlink("unmounted", root.path().join("owl")).unwrap();
        census(root.path())
    });
    let outcome = Cache::new().run("", &[]);
    assert_eq!(outcome.answer, "cat:2 dog:2");
    assert_names(&outcome.log, &STRAYS.map(|(_, note)| note));
    assert_names(&outcome.log, &["owl: a link to nothing"]);
}
