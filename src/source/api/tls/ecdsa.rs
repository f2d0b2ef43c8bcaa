//! The ECDSA that Go has and ring lacks: the curve P-521, and SHA-512 on any curve.
//!
//! RustCrypto does the arithmetic. rustls's other provider, AWS-LC, would add a large C library.

use std::sync::{Arc, OnceLock};

use p521::ecdsa::signature::Signer as _;
use p521::ecdsa::signature::hazmat::PrehashVerifier;
use p521::pkcs8::DecodePrivateKey;
use rustls::crypto::ring::kx_group;
use rustls::crypto::{CryptoProvider, KeyProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{
    AlgorithmIdentifier, InvalidSignature, PrivateKeyDer, SignatureVerificationAlgorithm,
    SubjectPublicKeyInfoDer, alg_id,
};
use rustls::sign::{Signer, SigningKey, public_key_to_spki};
use rustls::{SignatureAlgorithm, SignatureScheme};
use sha2::{Digest, Sha256, Sha384, Sha512};

type Algorithms = &'static [&'static dyn SignatureVerificationAlgorithm];

const SCHEME: SignatureScheme = SignatureScheme::ECDSA_NISTP521_SHA512;
/// TLS 1.3 uses the first for [`SCHEME`]. In TLS 1.2 a scheme does not fix the curve.
const WITH_SHA512: Algorithms = &[
    &Ecdsa(Curve::P521, Hash::Sha512),
    &Ecdsa(Curve::P384, Hash::Sha512),
    &Ecdsa(Curve::P256, Hash::Sha512),
];
const WITH_SHORTER_HASHES: Algorithms =
    &[&Ecdsa(Curve::P521, Hash::Sha384), &Ecdsa(Curve::P521, Hash::Sha256)];

/// Makes ring, with these additions, the provider of the process. kube takes no other.
pub(super) fn install_provider() -> &'static CryptoProvider {
    static INSTALLED: OnceLock<CryptoProvider> = OnceLock::new();
    INSTALLED.get_or_init(|| {
        #[allow(deprecated, reason = "it lacks post-quantum algorithms, which no server demands")]
        let ring = rustls::crypto::ring::default_provider();
        let known = ring.signature_verification_algorithms;
        let provider = CryptoProvider {
            signature_verification_algorithms: WebPkiSupportedAlgorithms {
                all: [known.all, WITH_SHA512, WITH_SHORTER_HASHES].concat().leak(),
                mapping: [known.mapping, &[(SCHEME, WITH_SHA512)]].concat().leak(),
            },
            key_provider: Box::leak(Box::new(Keys { ring: ring.key_provider })),
            // The first is offered at once. With ring's own order that is P-384, which costs both
            // sides milliseconds for each connection.
            kx_groups: vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1],
            ..ring
        };
        // It fails only if TLS has been set up before, and nothing else here uses TLS.
        _ = provider.clone().install_default();
        provider
    })
}

#[derive(Debug)]
enum Curve {
    P256,
    P384,
    P521,
}

#[derive(Debug)]
enum Hash {
    Sha256,
    Sha384,
    Sha512,
}

#[derive(Debug)]
struct Ecdsa(Curve, Hash);

impl Ecdsa {
    fn verify(&self, key: &[u8], message: &[u8], der: &[u8]) -> Result<(), p521::ecdsa::Error> {
        let digest = match self.1 {
            Hash::Sha256 => Sha256::digest(message).to_vec(),
            Hash::Sha384 => Sha384::digest(message).to_vec(),
            Hash::Sha512 => Sha512::digest(message).to_vec(),
        };
        match self.0 {
            Curve::P256 => p256::ecdsa::VerifyingKey::from_sec1_bytes(key)?
                .verify_prehash(&digest, &p256::ecdsa::Signature::from_der(der)?),
            Curve::P384 => p384::ecdsa::VerifyingKey::from_sec1_bytes(key)?
                .verify_prehash(&digest, &p384::ecdsa::Signature::from_der(der)?),
            Curve::P521 => p521::ecdsa::VerifyingKey::from_sec1_bytes(key)?
                .verify_prehash(&digest, &p521::ecdsa::Signature::from_der(der)?),
        }
    }
}

impl SignatureVerificationAlgorithm for Ecdsa {
    fn verify_signature(
        &self,
        public_key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        self.verify(public_key, message, signature).map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        match self.0 {
            Curve::P256 => alg_id::ECDSA_P256,
            Curve::P384 => alg_id::ECDSA_P384,
            Curve::P521 => alg_id::ECDSA_P521,
        }
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        match self.1 {
            Hash::Sha256 => alg_id::ECDSA_SHA256,
            Hash::Sha384 => alg_id::ECDSA_SHA384,
            Hash::Sha512 => alg_id::ECDSA_SHA512,
        }
    }
}

/// Loads a client's key on P-521, and leaves any other to ring.
#[derive(Debug)]
struct Keys {
    ring: &'static dyn KeyProvider,
}

impl KeyProvider for Keys {
    fn load_private_key(
        &self,
        der: PrivateKeyDer<'static>,
    ) -> Result<Arc<dyn SigningKey>, rustls::Error> {
        // ring goes first, because a SEC1 key need not name its curve.
        self.ring.load_private_key(der.clone_key()).or_else(|error| {
            let key = match &der {
                PrivateKeyDer::Pkcs8(_) => p521::SecretKey::from_pkcs8_der(der.secret_der()).ok(),
                PrivateKeyDer::Sec1(_) => p521::SecretKey::from_sec1_der(der.secret_der()).ok(),
                _ => None,
            };
            Ok(Arc::new(P521Key(key.ok_or(error)?.into())) as _)
        })
    }
}

#[derive(Clone, Debug)]
struct P521Key(p521::ecdsa::SigningKey);

impl SigningKey for P521Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&SCHEME).then(|| Box::new(self.clone()) as _)
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        Some(public_key_to_spki(&alg_id::ECDSA_P521, self.0.verifying_key().to_sec1_point(false)))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for P521Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let signature: p521::ecdsa::Signature =
            self.0.try_sign(message).map_err(|it| rustls::Error::General(it.to_string()))?;
        Ok(signature.to_der().as_bytes().to_vec())
    }

    fn scheme(&self) -> SignatureScheme {
        SCHEME
    }
}
