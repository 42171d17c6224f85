use burn_tile::{Config, Error, Mode, Tune};

use crate::process::{FORCED, isolated};
use crate::reference::Host;
use crate::support::assert_on_tiles;

#[test]
fn a_second_call_is_harmless_even_when_late() {
    isolated(&[], || {
        burn_tile::install_with(Config::default().with_mode(Mode::Force).with_tune(Tune::Off)).unwrap();
        burn_tile::install_with(Config::default().with_mode(Mode::Off)).unwrap();
        let x = Host::integers([3, 3], 1);
        x.matmul(&x).assert_is(x.upload().matmul(x.upload()));
        burn_tile::install().unwrap();
        assert_on_tiles(1);
    });
}

#[test]
fn a_late_call_says_where_to_move_it() {
    isolated(FORCED, || {
        let x = Host::integers([3, 3], 1);
        x.assert_is(x.upload() + 0.0);
        let error = burn_tile::install().unwrap_err();
        assert_eq!(error, Error::InstalledLate);
        assert!(error.to_string().contains("top of main"));
    });
}

#[test]
fn an_unknown_value_lists_the_known_ones() {
    isolated(&[("BURN_TILE_TUNE", "eager")], || {
        let expected = "BURN_TILE_TUNE=eager is not known; use one of: lazy, full, off";
        assert_eq!(burn_tile::install().unwrap_err().to_string(), expected);
        let x = Host::integers([3, 3], 1).upload();
        assert_eq!(burn_tile::ops::try_matmul(x.clone(), x).map(drop).unwrap_err().to_string(), expected);
    });
}

#[test]
fn the_first_call_takes_effect_after_a_custom_op_has_read_the_environment() {
    isolated(FORCED, || {
        let on_cpu = burn::Tensor::<2>::ones([1, 1], &burn::tensor::Device::flex());
        assert_eq!(burn_tile::ops::matmul(on_cpu.clone(), on_cpu).into_scalar::<f32>(), 1.0);
        burn_tile::install_with(Config::default().with_mode(Mode::Off)).unwrap();
        let x = Host::integers([3, 3], 1);
        x.matmul(&x).assert_is(burn_tile::ops::matmul(x.upload(), x.upload()));
        assert_eq!(burn_tile::report().tile_launches(), 0);
    });
}
