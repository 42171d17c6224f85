//! Fits a linear layer, and shows which kernels ran.

use burn::nn::LinearConfig;
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::tensor::Distribution;

fn main() -> Result<(), burn_tile::Error> {
    burn_tile::install()?; // The only change to a Burn program. It comes before the first tensor.

    let device = Device::default().autodiff();
    let inputs = Tensor::<2>::random([4096, 8], Distribution::Normal(0.0, 1.0), &device);
    let targets = inputs.clone() * 2.0 + 1.0;
    let mut model = LinearConfig::new(8, 8).init(&device);
    let mut optimizer = SgdConfig::new().init();
    for step in 1..=20 {
        let loss = (model.forward(inputs.clone()) - targets.clone()).square().mean();
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(2.0, model, gradients);
        println!("step {step}: loss {:.6}", loss.into_scalar::<f32>());
    }

    println!("{}", burn_tile::report()); // What ran where, and why.
    Ok(())
}
