"""/tokenize and /detokenize, in vLLM's shape."""

from router.api import limits
from router.api.bodies.chat import ChatBody
from router.api.bodies.tokens import DetokenizeBody, TokenizeBody
from router.api.conversation import render
from router.api.errors import BadRequestError
from router.api.exchange import encode
from router.api.plan import Context, check_tokens, tokenise


def tokenize(body: TokenizeBody, context: Context) -> bytes:
    # Clients count tokens in order to shorten a text, so it may exceed the model's context.
    roomy = context._replace(max_length=max(context.max_length, limits.COUNTED_TOKENS))
    if body.messages is not None and body.prompt is None:
        chat = ChatBody(
            messages=body.messages,
            tools=body.tools,
            chat_template_kwargs=body.chat_template_kwargs,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
        )
        salt = context.caller.salt(body.cache_salt)
        tokens = tokenise(roomy, render(chat, context.model), "messages", salt)
    elif body.prompt is not None and body.messages is None:
        tokens = tokenise(roomy, body.prompt, "prompt", body.add_special_tokens is not False)
    else:
        raise BadRequestError("prompt", "or 'messages' is required, but not both")
    names = map(context.model.tokenizer.id_to_token, tokens)
    return encode(
        {
            "count": len(tokens),
            "max_model_len": context.max_length,
            "tokens": list(tokens),
            "token_strs": list(names) if body.return_token_strs else None,
        }
    )


def detokenize(body: DetokenizeBody, context: Context) -> bytes:
    if len(body.tokens) > (limit := max(context.max_length, limits.COUNTED_TOKENS)):
        raise BadRequestError("tokens", f"has more than {limit} tokens")
    check_tokens(body.tokens, context.model, "tokens")
    return encode({"prompt": context.model.decode(body.tokens)})
