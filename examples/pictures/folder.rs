use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use burn_dataset::Dataset;
use burn_dataset::vision::{Annotation, ImageDatasetItem, ImageFolderDataset, PixelDepth};
use image::imageops::{FilterType, resize};
use image::{Rgb, Rgb32FImage};

use super::{Picture, Pictures};

/// Those that Burn's dataset takes.
const EXTENSIONS: [&str; 4] = ["bmp", "jpg", "jpeg", "png"];

/// Every image under `root`, scaled to `side` pixels square. Its class is the name of its own folder.
pub fn read(root: &Path, side: u32) -> Result<Pictures> {
    let mut items = Vec::new();
    for path in image_paths(root)? {
        let class = path.parent().filter(|folder| *folder != root).and_then(Path::file_name);
        let class = class.with_context(|| format!("{} is not in a class's folder", path.display()))?;
        items.push((path.clone(), class.to_string_lossy().into_owned()));
    }
    let classes: Vec<String> = BTreeSet::from_iter(items.iter().map(|(_, class)| class.clone())).into_iter().collect();
    ensure!(classes.len() > 1, "{} has one class, `{}`, and a classifier needs two", root.display(), classes[0]);
    ensure!(items.len() > classes.len(), "{} has one image a class, which leaves none to hold out", root.display());

    let dataset = ImageFolderDataset::new_classification_with_items(items.clone(), &classes)?;
    let picture = |(index, (path, _)): (usize, &(PathBuf, String))| {
        // Burn's dataset would panic, without the file's name.
        image::open(path).with_context(|| format!("cannot decode {}", path.display()))?;
        let item = dataset.get(index)?;
        let Annotation::Label(label) = item.annotation else { bail!("{} has no label", path.display()) };
        Ok(Picture { pixels: resize(&on_white(&item), side, side, FilterType::Triangle), label })
    };
    Ok(Pictures { all: items.iter().enumerate().map(picture).collect::<Result<_>>()?, classes })
}

/// In order of name. Hidden entries are left out, such as the `._cat.jpg` that macOS puts in archives.
fn image_paths(root: &Path) -> Result<Vec<PathBuf>> {
    let (mut folders, mut images) = (vec![root.to_path_buf()], Vec::new());
    while let Some(folder) = folders.pop() {
        for entry in folder.read_dir().with_context(|| format!("cannot read {}", folder.display()))? {
            let entry = entry?;
            let path = entry.path();
            if entry.file_name().as_encoded_bytes().starts_with(b".") {
                continue;
            } else if path.is_dir() {
                folders.push(path);
            } else if path.extension().is_some_and(|it| EXTENSIONS.iter().any(|known| it.eq_ignore_ascii_case(known))) {
                images.push(path);
            }
        }
    }
    ensure!(!images.is_empty(), "{} has no images ({})", root.display(), EXTENSIONS.join(", "));
    images.sort();
    Ok(images)
}

/// Grey or colour, of any depth, with any transparency laid on white.
fn on_white(item: &ImageDatasetItem) -> Rgb32FImage {
    let unit = |value| match value {
        PixelDepth::U8(value) => f32::from(value) / f32::from(u8::MAX),
        PixelDepth::U16(value) => f32::from(value) / f32::from(u16::MAX),
        PixelDepth::F32(value) => value,
    };
    let values: Vec<f32> = item.image.iter().map(unit).collect();
    let channels = values.len() / (item.image_width * item.image_height).max(1);
    Rgb32FImage::from_fn(item.image_width as u32, item.image_height as u32, |column, row| {
        let pixel = &values[(row as usize * item.image_width + column as usize) * channels..][..channels];
        let alpha = if channels.is_multiple_of(2) { pixel[channels - 1] } else { 1.0 };
        Rgb([0, 1, 2].map(|channel| pixel[if channels < 3 { 0 } else { channel }] * alpha + 1.0 - alpha))
    })
}
