//! The vision example: its model beside Burn's CPU backend, and the folders that users bring.

use std::fs;
use std::path::Path;

use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn_tile_examples::cnn::Cnn;
use burn_tile_examples::pictures;
use image::{DynamicImage, ImageBuffer, Luma, Rgb, Rgba};

use crate::process::{FORCED, installed};
use crate::support::calls_on_tiles;

#[test]
fn a_stock_cnn_trains_with_every_convolution_on_tiles() {
    const STEPS: usize = 6;
    installed(FORCED, || {
        let drawn = pictures::draw(16, 15, &mut fastrand::Rng::with_seed(0));
        let [training, _] = drawn.split(&mut fastrand::Rng::with_seed(0));
        Device::flex().seed(0);
        let weights = Cnn::new(drawn.classes.len(), &Device::flex()).into_record();
        let [actual, expected] = [Device::default().autodiff(), Device::flex().autodiff()].map(|device| {
            let mut model = Cnn::new(drawn.classes.len(), &device).load_record(weights.clone());
            let (mut optimizer, mut losses) = (AdamWConfig::new().init(), [0.0; STEPS]);
            for loss in &mut losses {
                let (images, labels) = pictures::batch(&training, &device);
                (model, *loss) = model.learn(images, labels, &mut optimizer, 2e-3);
            }
            device.sync().unwrap();
            losses
        });
        assert!(actual[STEPS - 1] < actual[0] - 0.3, "{actual:?}");
        assert!(actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 5e-3), "{actual:?} against {expected:?}");
        let calls = ["conv", "conv-input-gradient", "conv-weight-gradient"].map(calls_on_tiles);
        assert_eq!(calls, [4 * STEPS, 3 * STEPS, 4 * STEPS]);
    });
}

fn save(root: &Path, name: &str, image: impl Into<DynamicImage>) {
    let path = root.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    image.into().save(path).unwrap();
}

#[test]
fn images_of_any_size_depth_and_format_are_read_by_class() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    save(root, "red/a.BMP", ImageBuffer::from_pixel(9, 3, Rgb([255u8, 0, 0])));
    save(root, "red/b.png", ImageBuffer::from_pixel(1, 1, Rgb([u16::MAX, 0, 0])));
    save(root, "more/white/c.jpeg", ImageBuffer::from_pixel(16, 40, Luma([255u8])));
    save(root, "more/white/d.png", ImageBuffer::from_pixel(5, 5, Rgba([0u8; 4])));
    for stray in ["red/._a.png", "red/notes.txt", "README"] {
        fs::write(root.join(stray), "no image").unwrap();
    }
    let read = pictures::read(root, 4).unwrap();
    assert_eq!((read.classes.join(" "), read.all.len()), ("red white".into(), 4));
    for picture in &read.all {
        let colour = [[1.0, 0.0, 0.0], [1.0; 3]][picture.label];
        assert_eq!(picture.pixels.dimensions(), (4, 4));
        assert!(picture.pixels.iter().zip(colour.iter().cycle()).all(|(a, b)| (a - b).abs() < 0.01));
    }
    for side in read.split(&mut fastrand::Rng::with_seed(0)) {
        assert!(matches!(side[..], [first, second] if first.label != second.label));
    }
}

#[test]
fn a_folder_that_cannot_train_a_classifier_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let root = &folder.path().join("pets");
    let assert_refused = |parts: [&str; 2]| {
        let message = format!("{:#}", pictures::read(root, 4).err().unwrap());
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    };
    let add = |name| save(root, name, ImageBuffer::from_pixel(2, 2, Luma([0u8])));
    assert_refused(["cannot read", "pets"]);
    fs::create_dir_all(root.join("cat")).unwrap();
    assert_refused(["pets", "has no images"]);
    add("cat/a.png");
    assert_refused(["pets", "one class, `cat`"]);
    add("dog/a.png");
    assert_refused(["pets", "none to hold out"]);
    let whole = fs::read(root.join("dog/a.png")).unwrap();
    for damaged in [&[][..], &whole[..whole.len() / 2]] {
        fs::write(root.join("dog/torn.png"), damaged).unwrap();
        assert_refused(["cannot decode", "torn.png"]);
    }
    add("cover.png");
    assert_refused(["cover.png", "not in a class's folder"]);
}
