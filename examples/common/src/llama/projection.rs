use super::config::LlamaConfig;

/// One of a layer's matrices, in the order in which a token meets them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Projection {
    #[value(name = "q_proj")]
    Query,
    #[value(name = "k_proj")]
    Key,
    #[value(name = "v_proj")]
    Value,
    #[value(name = "o_proj")]
    Output,
    #[value(name = "gate_proj")]
    Gate,
    #[value(name = "up_proj")]
    Up,
    #[value(name = "down_proj")]
    Down,
}

impl Projection {
    /// A mixture of experts has only those of the attention.
    pub fn all(config: &LlamaConfig) -> &'static [Self] {
        let all = <Self as clap::ValueEnum>::value_variants();
        if config.variant.mixture.is_some() { &all[..4] } else { all }
    }

    pub fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self).expect("none is skipped").get_name().into()
    }

    /// Its path in `transformers`.
    pub fn module(self, layer: usize) -> String {
        format!("model.layers.{layer}.{}.{}", if self < Self::Gate { "self_attn" } else { "mlp" }, self.name())
    }

    /// `[outputs, inputs]`.
    pub fn shape(self, config: &LlamaConfig) -> [usize; 2] {
        let LlamaConfig { width, inner, heads, key_heads, head_size, .. } = *config;
        match self {
            Self::Query => [heads * head_size, width],
            Self::Key | Self::Value => [key_heads * head_size, width],
            Self::Output => [width, heads * head_size],
            Self::Gate | Self::Up => [inner, width],
            Self::Down => [width, inner],
        }
    }

    pub fn has_bias(self, config: &LlamaConfig) -> bool {
        if self == Self::Output {
            config.variant.has_output_bias
        } else {
            self < Self::Output && config.variant.has_biases
        }
    }
}
