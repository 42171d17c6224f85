use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use image::{ImageFormat, Rgb32FImage};

use super::decoding::{Claim, FORMATS, decode};
use super::files::{self, LeftOut};
use super::{Picture, Pictures, classes};

/// Every image under `root`, scaled to `side` pixels square. Its class is the name of a folder around it.
/// Whatever else is there is listed on standard error.
pub fn read(root: &Path, side: u32) -> Result<Pictures> {
    let mut left_out = LeftOut::default();
    let decoded = decode_all(root, side, &mut left_out)?;
    left_out.print();
    ensure!(!decoded.is_empty(), "{} has no images in folders of their classes; {FORMATS} are read", root.display());

    let route = |path: &Path| {
        let folders = path.parent().and_then(|it| it.strip_prefix(root).ok()).expect("the file is under the root");
        folders.iter().map(|name| name.to_string_lossy().into_owned()).collect()
    };
    let routes: Vec<Vec<String>> = decoded.iter().map(|(path, _)| route(path)).collect();
    let names = classes::of(root, &routes)?;
    let classes: Vec<String> = BTreeSet::from_iter(&names).into_iter().map(|name| name.to_string()).collect();
    ensure!(classes.len() > 1, "{} has one class, `{}`, and a classifier needs two", root.display(), classes[0]);
    ensure!(names.len() > classes.len(), "{} has one image a class, which leaves none to hold out", root.display());

    let label = |name: &str| classes.partition_point(|class| class.as_str() < name);
    let all =
        decoded.into_iter().zip(names).map(|((_, pixels), name)| Picture { pixels, label: label(name) }).collect();
    Ok(Pictures { all, classes })
}

fn decode_all(root: &Path, side: u32, left_out: &mut LeftOut) -> Result<Vec<(PathBuf, Rgb32FImage)>> {
    let paths = files::list(root, left_out)?;
    let readable: HashSet<PathBuf> =
        paths.iter().filter(|path| Claim::of(path) == Claim::Readable).map(|path| path.with_extension("")).collect();
    let mut decoded = Vec::new();
    for path in paths {
        let (claim, shown) = (Claim::of(&path), path.display());
        if path.parent() == Some(root) {
            // Other formats there are likelier a README's illustrations than pictures without a class.
            let format = ImageFormat::from_path(&path);
            let is_stray = matches!(format, Ok(ImageFormat::Bmp | ImageFormat::Jpeg | ImageFormat::Png));
            ensure!(!is_stray, "{shown} is not in a class's folder");
            left_out.add("not in a class's folder", &path);
        } else if claim == Claim::Unreadable && readable.contains(&path.with_extension("")) {
            left_out.add("its copy in another format is read", &path);
        } else {
            match (decode(&path, side), claim) {
                (Ok(pixels), _) => decoded.push((path, pixels)),
                (Err(error), Claim::Readable) => return Err(error).with_context(|| format!("cannot decode {shown}")),
                (Err(_), Claim::Unreadable) => {
                    bail!("cannot decode {shown}: convert it, since only {FORMATS} are read")
                }
                (Err(_), Claim::NoPicture) => {
                    let kind = path.extension().map(|it| format!(" (.{})", it.to_string_lossy().to_lowercase()));
                    left_out.add(format!("not a picture{}", kind.unwrap_or_default()), &path);
                }
            }
        }
    }
    Ok(decoded)
}
