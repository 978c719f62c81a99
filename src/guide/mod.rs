//! The manual. Start with [`limits`] and [`keys`], and with [`lockout`] to stop guessing.

// Each page is a file in `docs`, which ends with where its links lead among those files. The first
// definition of a link wins, so `links.md` makes them lead to these modules instead.
macro_rules! pages {
    ($($module:ident: $file:literal,)*) => {$(
        #[allow(rustdoc::redundant_explicit_links, reason = "they replace the links to files")]
        #[doc = concat!(include_str!("links.md"), "\n", include_str!(concat!("../../docs/", $file, ".md")))]
        pub mod $module {}
    )*};
}

pages! {
    architecture: "architecture",
    billing: "billing",
    client: "client",
    for_your_customers: "for-your-customers",
    from_tower_governor: "from-tower-governor",
    keys: "keys",
    limits: "limits",
    lockout: "lockout",
    metering: "metering",
    operating: "operating",
    performance: "performance",
    plans: "plans",
    policy_file: "policy-file",
    protection: "protection",
    redis: "redis",
    replies: "replies",
    scopes: "scopes",
    servers: "servers",
    stores: "stores",
    testing: "testing",
}

/// The JSON Schema of a refusal.
///
#[doc = concat!("```json\n", include_str!("../../docs/refusal.schema.json"), "```")]
pub mod refusal_schema {}

/// Whole programs. In a checkout, `cargo run --all-features --example <name>` runs one.
#[cfg(not(doctest))]
pub mod examples {
    macro_rules! examples {
        ($($name:ident)*) => {$(
            #[doc = concat!("The source of `examples/", stringify!($name), ".rs`.\n\n````rust,no_run")]
            #[doc = include_str!(concat!("../../examples/", stringify!($name), ".rs"))]
            #[doc = "````"]
            pub mod $name {}
        )*};
    }

    examples! {
        hyper_server llm_api metered_api operate partner_bucket polite_client quickstart token_stream tonic_server two_tier
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
