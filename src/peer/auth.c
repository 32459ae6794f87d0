#include "peer/auth.h"

#include "core/token.h"
#include "peer/handshake_msg.h"

tow_status tow_auth_prepare(tow_auth *auth, const tow_config *config)
{
    if (tow_auth_token(auth, config))
        return TOW_OK;
    tow_status status = tow_token_read(config->token_path, true, auth->file_token);
    if (status != TOW_AUTH_ERROR)
        return status;
    tow_format(auth->why_none, sizeof auth->why_none, "%s", tow_last_error());
    return TOW_OK;
}

const char *tow_auth_token(const tow_auth *auth, const tow_config *config)
{
    if (config->token)
        return config->token;
    return *auth->file_token ? auth->file_token : NULL;
}

unsigned tow_auth_policy(const tow_auth *auth, const tow_config *config, bool same_user)
{
    unsigned source = config->token ? TOW_TOKEN_GIVEN : *auth->file_token ? TOW_TOKEN_FROM_FILE : 0;
    return source | (config->allow_anyone ? TOW_ALLOWS_ANYONE : 0) |
           (same_user ? TOW_SEES_SAME_USER : 0);
}

tow_admission tow_auth_judge(unsigned ours, unsigned theirs, unsigned proved)
{
    if ((proved & TOW_HAS_TOKEN) ||
        ((ours & TOW_SEES_SAME_USER) && !((ours | theirs) & TOW_TOKEN_GIVEN)))
        return TOW_TRUSTED;
    bool lacks_key = !proved && ((ours | theirs) & TOW_ENCRYPTS);
    if (((proved & TOW_HAS_SECRET) && !(ours & TOW_TOKEN_GIVEN)) ||
        ((ours & TOW_ALLOWS_ANYONE) && !lacks_key))
        return TOW_ADMITTED;
    return TOW_DENIED;
}

tow_status tow_auth_explain(const tow_auth *auth, const tow_config *config, unsigned theirs)
{
    unsigned ours = tow_auth_policy(auth, config, false);
    if (ours & theirs & TOW_TOKEN_GIVEN)
        tow_set_error("the two sides' tokens differ. Give");
    else if (ours & TOW_TOKEN_GIVEN)
        tow_set_error("this side was given a token, and the other was not. Give");
    else if (theirs & TOW_TOKEN_GIVEN)
        tow_set_error("the other side was given a token, and this one was not. Give");
    else if (!(ours & TOW_TOKEN_FROM_FILE))
        tow_set_error("this side has no token, since %s. Give", auth->why_none);
    else if (!(theirs & TOW_TOKEN_FROM_FILE))
        tow_set_error("the other side has no token, and can have no token file. Give");
    else
        tow_set_error("the two sides' token files differ, as between users, or hosts that share no "
                      "home. Copy one over the other (here it is %.200s), or give",
                      config->token_path);
    const char *hint = "";
    if (((ours | theirs) & TOW_ALLOWS_ANYONE) && (config->encrypt || (theirs & TOW_ENCRYPTS)))
        hint = ". allow_anyone is not enough for encrypt, whose key is made from the token or from "
               "the secret in a node's address";
    else if ((ours ^ theirs) & TOW_ALLOWS_ANYONE)
        hint = ". To do without one, both sides need allow_anyone";
    return tow_fail(TOW_AUTH_ERROR, "%s both the same token, as token= or TOWLINE_TOKEN%s",
                    tow_last_error(), hint);
}

tow_status tow_auth_blame(const tow_auth *auth, const tow_config *config, uint64_t since,
                          tow_status status)
{
    if (auth->refused_at < since ||
        (status != TOW_CONNECT_ERROR && status != TOW_TIMEOUT && status != TOW_PEER_LOST))
        return status;
    char effect[TOW_TEXT_MAX];
    tow_format(effect, sizeof effect, "%s", tow_last_error());
    tow_auth_explain(auth, config, auth->refused_policy);
    return tow_fail(TOW_AUTH_ERROR, "a caller was refused: %s. Then %s", tow_last_error(), effect);
}
