// Package keyring reads the list of keys that encrypt snapshots. Its errors never include its
// content.
package keyring

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"
)

const (
	// Unencrypted is the line in a key file that stands for no encryption.
	Unencrypted = "unencrypted"

	keySize = 32
)

// Key is a secret. The zero Key has the empty ID, and encrypts nothing.
type Key struct {
	// ID names the key without revealing it.
	ID     string
	secret []byte
	config bool
}

// ForConfig returns the variant of the key that encrypts configs. A guest chooses the content of its
// packs, so a pack must never decrypt as a config.
func (k Key) ForConfig() Key {
	k.config = true
	return k
}

// Ring lists the keys that can decrypt snapshots. New snapshots are encrypted with the first.
type Ring []Key

// Parse reads the text of a key file, and returns a ring that is never empty.
func Parse(text string) (ring Ring, err error) {
	for n, line := range strings.Split(text, "\n") {
		line, _, _ = strings.Cut(line, "#")
		line = strings.TrimSpace(line)
		switch {
		case line == "":
		case strings.EqualFold(line, Unencrypted):
			ring = append(ring, Key{})
		default:
			secret, err := hex.DecodeString(line)
			if err != nil {
				secret, err = base64.RawStdEncoding.DecodeString(strings.TrimRight(line, "="))
			}
			if err != nil || len(secret) != keySize {
				return nil, fmt.Errorf("line %d must be %d bytes in base64 or hexadecimal, with no quotes or name, or the word %s", n+1, keySize, Unencrypted)
			}
			key := Key{secret: secret}
			key.ID = hex.EncodeToString(key.derive(nil, "torpor key id")[:8])
			ring = append(ring, key)
		}
	}
	if len(ring) == 0 {
		return nil, errors.New("it has no key; `openssl rand -base64 32` makes one")
	}
	return ring, nil
}

// Find returns the key with the given ID, or says how to supply it.
func (r Ring) Find(id string) (Key, error) {
	for _, key := range r {
		if key.ID == id {
			return key, nil
		}
	}
	if id == "" {
		return Key{}, fmt.Errorf("it is not encrypted, so anyone may have written it; to accept it, add the line %q to the keys", Unencrypted)
	}
	return Key{}, fmt.Errorf("it is encrypted with the key %.32q, and opens once the Secret torpor-snapshot-keys, or the file in --snapshot-key-file, has that key", id)
}

// Blind returns a name for the text that tells nothing of it to those who lack the key.
func (k Key) Blind(text string) string {
	return hex.EncodeToString(k.derive([]byte(text), "torpor base name")[:16])
}

// Cipher returns AES-256-GCM under a key derived from the salt, or nil for the zero Key.
func (k Key) Cipher(salt []byte) (cipher.AEAD, error) {
	if k.ID == "" {
		return nil, nil
	}
	purpose := "torpor snapshot layer"
	if k.config {
		purpose = "torpor snapshot config"
	}
	block, err := aes.NewCipher(k.derive(salt, purpose))
	if err != nil {
		return nil, err
	}
	return cipher.NewGCM(block)
}

func (k Key) derive(salt []byte, purpose string) []byte {
	// HKDF fails only for an invalid key size.
	key, _ := hkdf.Key(sha256.New, k.secret, salt, purpose, keySize)
	return key
}
