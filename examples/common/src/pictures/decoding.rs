//! From a file to pixels.

use std::path::Path;

use image::imageops::{FilterType, resize};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, ImageResult, Limits, Rgb32FImage};

pub const FORMATS: &str = "BMP, GIF, JPEG, PNG, PNM, TIFF and WebP";

/// What a file's name says that it holds. Its bytes decide how it is decoded.
#[derive(Clone, Copy, PartialEq)]
pub enum Claim {
    Readable,
    /// A picture that there is no decoder for, such as a HEIC or a camera's raw file.
    Unreadable,
    NoPicture,
}

impl Claim {
    pub fn of(path: &Path) -> Self {
        let media_type = mime_guess::from_path(path).first_raw().filter(|it| it.starts_with("image/"));
        match ImageFormat::from_path(path).ok().or(media_type.and_then(ImageFormat::from_mime_type)) {
            Some(format) if format.reading_enabled() => Self::Readable,
            None if media_type.is_none() => Self::NoPicture,
            _ => Self::Unreadable,
        }
    }
}

/// Upright and `side` pixels square, with any transparency laid on white.
pub fn decode(path: &Path, side: u32) -> ImageResult<Rgb32FImage> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    // A damaged header can claim any size.
    Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    let mut pixels = image.into_rgba32f();
    for pixel in pixels.pixels_mut() {
        let alpha = pixel[3];
        pixel.0 = pixel.0.map(|channel| channel * alpha + (1.0 - alpha));
    }
    Ok(DynamicImage::from(resize(&pixels, side, side, FilterType::Triangle)).into_rgb32f())
}
